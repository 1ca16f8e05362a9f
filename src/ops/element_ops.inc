// The element-wise ops. Each line gives an op's record, its plain loops and its vector kernels.
//
//   ELEMENT_OP(Name, name, inputs, kind, domain, formula, gradients...)
//
// kind:      Float, Integer, Number (either, or booleans) or Compare (gives booleans).
// domain:    where tests draw operands from.
// formula:   in the operands `a` and `b`. Whoever includes this file defines the capitalised
//            functions for its own number type, and `K` makes a constant.
// gradients: for `a`, then `b`, as IR. `g` is the output's gradient and `y` the output.
//
// Relu, maximum and minimum let NaN through, so that a diverged step is noticed.

// clang-format off
ELEMENT_OP(Add, add, 2, Number, kAnywhere, a + b, g, g)
ELEMENT_OP(Sub, sub, 2, Number, kAnywhere, a - b, g, -g)
ELEMENT_OP(Mul, mul, 2, Number, kAnywhere, a * b, g * b, g * a)
ELEMENT_OP(Div, div, 2, Number, kPositive, Divide(a, b), g / b, -g * (a / b) / b)
ELEMENT_OP(Pow, pow, 2, Float, kPositive, Power(a, b),
           g * where(equal(b, 0), 0, b * pow(a, b - 1)), g * where(equal(a, 0), 0, y * log(a)))
ELEMENT_OP(Maximum, maximum, 2, Number, kAnywhere, Select(Either(a > b, IsNotANumber(a)), a, b),
           g * share_of_tie(b, a), g * share_of_tie(a, b))
ELEMENT_OP(Minimum, minimum, 2, Number, kAnywhere, Select(Either(a < b, IsNotANumber(a)), a, b),
           g * share_of_tie(a, b), g * share_of_tie(b, a))

ELEMENT_OP(Remainder, remainder, 2, Number, kPositive, TruncatedRemainder(a, b),
           g, -g * round((a - y) / b))

ELEMENT_OP(BitAnd, bit_and, 2, Integer, kAnywhere, a & b)
ELEMENT_OP(BitOr, bit_or, 2, Integer, kAnywhere, a | b)
ELEMENT_OP(BitXor, bit_xor, 2, Integer, kAnywhere, a ^ b)
ELEMENT_OP(ShiftLeft, shift_left, 2, Integer, kAnywhere, FitsShift(b) ? a * (uint64_t{1} << b) : 0)
ELEMENT_OP(ShiftRight, shift_right, 2, Integer, kAnywhere, FitsShift(b) ? a >> b : -(a < K(0)))

ELEMENT_OP(Equal, equal, 2, Compare, kAnywhere, a == b)
ELEMENT_OP(Less, less, 2, Compare, kAnywhere, a < b)
ELEMENT_OP(LessEqual, less_equal, 2, Compare, kAnywhere, a <= b)

ELEMENT_OP(Neg, neg, 1, Number, kAnywhere, Negate(a), -g)
ELEMENT_OP(Abs, abs, 1, Number, kAnywhere, Magnitude(a), g * sign(a))
ELEMENT_OP(Sign, sign, 1, Number, kAnywhere, Select(a > K(0), K(1), Select(a < K(0), K(-1), a)))
ELEMENT_OP(Floor, floor, 1, Float, kAnywhere, RoundDown(a))
ELEMENT_OP(Round, round, 1, Float, kAnywhere, RoundToEven(a))
ELEMENT_OP(Sqrt, sqrt, 1, Float, kPositive, SquareRoot(a), g / (y * 2))
ELEMENT_OP(Exp, exp, 1, Float, kAnywhere, Exponential(a), g * y)
ELEMENT_OP(Log, log, 1, Float, kPositive, Logarithm(a), g / a)
ELEMENT_OP(Expm1, expm1, 1, Float, kAnywhere, ExponentialMinusOne(a), g * exp(a))
ELEMENT_OP(Log1p, log1p, 1, Float, kPositive, LogarithmOfOnePlus(a), g / (a + 1))
ELEMENT_OP(Atan, atan, 1, Float, kAnywhere, ArcTangent(a), g / (1 + a * a))
ELEMENT_OP(Asinh, asinh, 1, Float, kAnywhere, AreaSine(a), g / sqrt(1 + a * a))
ELEMENT_OP(Sin, sin, 1, Float, kAnywhere, Sine(a), g * cos(a))
ELEMENT_OP(Cos, cos, 1, Float, kAnywhere, Cosine(a), -g * sin(a))
ELEMENT_OP(Tanh, tanh, 1, Float, kAnywhere, HyperbolicTangent(a), g * (1 - y * y))
ELEMENT_OP(Erf, erf, 1, Float, kAnywhere, ErrorFunction(a), g * (exp(-a * a) * 1.1283791670955126))

ELEMENT_OP(Relu, relu, 1, Number, kAnywhere, Select(a < K(0), K(0), a), where_positive(y, g))
ELEMENT_OP(CappedRelu, capped_relu, 2, Float, kPositive,
           Select(a < K(0), K(0), Select(b < a, b, a)),
           where_positive((b - y) * y, g), where_positive(a - b, g))
ELEMENT_OP(WherePositive, where_positive, 2, Float, kAnywhere, Select(a > K(0), b, K(0)),
           {}, where_positive(a, g))
ELEMENT_OP(Sigmoid, sigmoid, 1, Float, kAnywhere, K(1) / (K(1) + Exponential(Negate(a))),
           g * (y * (1 - y)))
ELEMENT_OP(Silu, silu, 1, Float, kAnywhere, a / (K(1) + Exponential(Negate(a))), g * silu_slope(a))
ELEMENT_OP(SiluSlope, silu_slope, 1, Float, kAnywhere,
           K(1) / (K(1) + Exponential(Negate(a))) *
               (K(1) + a * (K(1) - K(1) / (K(1) + Exponential(Negate(a))))),
           g * sigmoid(a) * sigmoid(-a) * (2 - a * tanh(a * 0.5)))
ELEMENT_OP(Softplus, softplus, 1, Float, kAnywhere,
           Select(a < K(0), K(0), a) + LogarithmOfOnePlus(Exponential(Negate(Magnitude(a)))),
           g * sigmoid(a))
ELEMENT_OP(Gelu, gelu, 1, Float, kAnywhere,
           K(0.5) * a * (K(1) + ErrorFunction(a * K(0.7071067811865476))), g * gelu_slope(a))
ELEMENT_OP(GeluSlope, gelu_slope, 1, Float, kAnywhere,
           K(0.5) * (K(1) + ErrorFunction(a * K(0.7071067811865476))) +
               a * K(0.3989422804014327) * Exponential(a * a * K(-0.5)),
           g * (2 - a * a) * exp(a * a * -0.5) * 0.3989422804014327)
// clang-format on
