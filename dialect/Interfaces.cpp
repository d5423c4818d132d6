#include "dialect/AttnDialect.h"

#include "dialect/Interfaces.cpp.inc"
