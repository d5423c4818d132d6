#include "dialect/MapTensors.h"
#include "lib/Emit/Expr.h"
