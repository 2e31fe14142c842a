/* The message's layout and the per-channel maths, which the build traces from syncbn_core into core.h. */
#pragma once

#include <math.h>

#define CORE static inline __attribute__((always_inline))
#include "core.h"
