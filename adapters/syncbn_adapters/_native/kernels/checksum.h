/* To tell whether activations have changed, at the speed of reading them. The result depends on `threads`. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t checksum_of(const void *bytes, size_t count, size_t threads);
