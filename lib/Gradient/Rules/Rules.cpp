#include "lib/Gradient/Rules/Rules.h"

using namespace mlir;

void attn::registerGradientRules(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, AttnDialect *,
                            arith::ArithDialect *, linalg::LinalgDialect *,
                            scf::SCFDialect *, tensor::TensorDialect *) {
    attachAttentionRule(context);
    attachControlRules(context);
    attachConvolutionRule(context);
    attachGraphRules(context);
    attachRecurrenceRules(context);
    attachTensorRules(context);
  });
}
