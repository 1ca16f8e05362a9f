// AdamW's step, written once for the IR and for the vector kernel. Whoever includes this file sees
// ops/adam.h, and defines ADAM_INLINE and `root` for its own number type.

template <class T>
ADAM_INLINE void take_in_gradient(const AdamFactors<T>& factors, T gradient, T& mean, T& square) {
  mean = mean * factors.beta1 + gradient * factors.intake1;
  square = square * factors.beta2 + gradient * gradient * factors.intake2;
}

template <class T>
ADAM_INLINE T stepped(const AdamFactors<T>& factors, T weights, T mean, T square) {
  const T step = mean * factors.step_size / (root(square) + factors.epsilon);
  return weights * factors.decay - step;
}
