/* A library of custom ops: cc -shared -fPIC custom_ops.c -o libcustom_ops.so */
#include <onnxtrain/onnxtrain_c.h>
#include <string.h>

static const float* real_attribute(const OnnxtrainCall* call, const char* name) {
  for (size_t i = 0; i < call->attribute_count; ++i) {
    const OnnxtrainAttribute* attribute = &call->attributes[i];
    if (strcmp(attribute->name, name) == 0) return attribute->floats;
  }
  return NULL;
}

static const char* row_energy_types(const OnnxtrainCall* call) {
  if (call->input_count != 1 || call->output_count != 1) return "it takes one input to one output";
  if (call->inputs[0].element_type != ONNXTRAIN_FLOAT32 || call->inputs[0].rank != 2)
    return "its input must be a float32 matrix";
  if (!real_attribute(call, "scale")) return "it needs the float attribute 'scale'";
  /* The output starts like the input, so it keeps any number of rows. */
  call->outputs[0].shape[1] = 1;
  return NULL;
}

/* scale * the sum of each row's squares */
static const char* row_energy(const OnnxtrainCall* call) {
  const int64_t rows = call->inputs[0].shape[0], columns = call->inputs[0].shape[1];
  const float scale = *real_attribute(call, "scale");
  const float* x = call->inputs[0].data;
  float* y = call->outputs[0].data;
  for (int64_t row = 0; row < rows; ++row) {
    y[row] = 0;
    for (int64_t i = 0; i < columns; ++i, ++x) y[row] += scale * *x * *x;
  }
  return NULL;
}

static const char kRowEnergyGradient[] =
    "[[\"Add\", [\"I(0)\", \"I(0)\"], [\"twice\"]],"
    " [\"Mul\", [\"GO(0)\", \"twice\"], [\"plain\"]],"
    " [\"Constant\", [], [\"scale\"],"
    "  {\"value_float\": {\"value\": \"scale\", \"dtype\": \"attribute\"}}],"
    " [\"Mul\", [\"plain\", \"scale\"], [\"GI(0)\"]]]";

const OnnxtrainCustomOps* onnxtrain_custom_ops(void) {
  static const OnnxtrainCustomOp kOps[] = {
      {"custom::RowEnergy", row_energy, row_energy_types, kRowEnergyGradient, 0},
  };
  static const OnnxtrainCustomOps kTable = {ONNXTRAIN_CUSTOM_OPS_VERSION, 1, kOps};
  return &kTable;
}
