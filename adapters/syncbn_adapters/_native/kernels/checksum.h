/* To tell whether activations have changed, at the speed of reading them. */
#pragma once

#include <stdint.h>

#include "frame.h"

/* Of the `count` bytes within the frame. It depends on the frame only if that is not all zeros. */
uint64_t checksum_of(const Frame *frame, const void *padded, size_t count, size_t threads);
