// The per-channel work between two passes. As one block it also runs the mailbox's exchange. As several, which a slow
// float64 unit needs for a wide layer, it finds the rows there already, and no block waits.

#define EACH_CHANNEL(c) for (long long c = blockIdx.x * THREADS + threadIdx.x; c < a.channels; c += gridDim.x * THREADS)

// These two make the message from sums that were taken elsewhere, as in a compiled graph.
KERNEL pack_forward(Call a) {
    const double count = a.count ? *a.count : a.outer * a.inner;
    write_header(a);
    EACH_CHANNEL(c) {
        const double centre = get(a.first, a.real_dtype, c), offsets = get(a.second, a.real_dtype, c);
        write_moments(a, c, count, centre, offsets, get(a.third, a.real_dtype, c));
    }
}

KERNEL pack_backward(Call a) {
    write_header(a);
    EACH_CHANNEL(c) write_gradient_sums(a, c, get(a.first, a.real_dtype, c), get(a.second, a.real_dtype, c));
}

// Zero if the rows have this rank's header, and NaN if not. All threads must call it.
__device__ double receive(const Call& a, const Rows& rows) {
    if (a.fault && gridDim.x == 1) exchange<false>(a);
    bool agreed = true;
    for (unsigned i = threadIdx.x; i < rows.ranks * HEADER_WORDS; i += THREADS) {
        const unsigned word = i % HEADER_WORDS;
        const double value = row(rows, i / HEADER_WORDS)[word];
        agreed &= word >= CHECKED_WORDS || value == (a.addends ? a.addends * a.header[word] : a.header[word]);
        if (a.pinned_headers && blockIdx.x == 0) a.pinned_headers[i] = value;
    }
    return __syncthreads_and(agreed) ? 0.0 : sqrt(-1.0);
}

// All channels or none, and so in one block.
__device__ void move_buffers(const Call& a, double count, const double* means, const double* m2s) {
    // Read before the barrier, as thread 0 moves the counter after it.
    const double momentum = a.momentum >= 0 ? a.momentum : a.counter ? cumulative_momentum(*a.counter) : 0;
    bool are_usable = true;
    for (long long c = threadIdx.x; c < a.channels; c += THREADS) are_usable &= is_usable(count, means[c], m2s[c]) != 0;
    if (!__syncthreads_and(are_usable)) return;
    for (long long c = threadIdx.x; c < a.channels; c += THREADS) {
        double mean = get(a.running_mean, a.mean_dtype, c), var = get(a.running_var, a.var_dtype, c);
        blend_running_stats(count, means[c], m2s[c], momentum, &mean, &var);
        set(a.running_mean, a.mean_dtype, c, mean), set(a.running_var, a.var_dtype, c, var);
    }
    if (threadIdx.x == 0 && a.counter) *a.counter += 1;
}

KERNEL merge_forward(Call a) {
    const Rows rows = {(const double*)a.rows, a.ranks, a.channels};
    const double poison = receive(a, rows);
    double count = total_count(rows), *shares = (double*)a.work + blockIdx.x * a.ranks;
    for (long long r = threadIdx.x; r < a.ranks; r += THREADS) shares[r] = share_of(row(rows, r)[COUNT], count);
    __syncthreads();
    double *means = (double*)a.merged, *m2s = means + a.channels;
    EACH_CHANNEL(c) {
        double mean, m2;
        if (a.addends) from_total(rows.words, a.channels, c, a.addends, &count, &mean, &m2);
        else merge_by_shares(rows, shares, c, &mean, &m2);
        means[c] = mean += poison, m2s[c] = m2;
        const double invstd = inverse_std(count, m2, a.eps);
        const double scale = a.weight ? invstd * get(a.weight, a.weight_dtype, c) : invstd;
        const double remainder = a.real_dtype ? 0 : mean - (float)mean;
        const double bias = a.bias ? get(a.bias, a.bias_dtype, c) : 0;
        const double statistics[] = {count, mean, invstd, scale, remainder, bias};
        EACH(row, BIASES + 1) set(a.statistics, a.real_dtype, row * a.channels + c, statistics[row]);
    }
    if (a.running_mean && is_last_to_arrive(a.arrivals, gridDim.x)) move_buffers(a, count, means, m2s);
}

// The factors of the input's gradient, for values that are centred on the rounded mean.
KERNEL merge_backward(Call a) {
    const Rows rows = {(const double*)a.rows, a.ranks, a.channels};
    const double poison = receive(a, rows), count = statistic(a, COUNTS, 0);
    EACH_CHANNEL(c) {
        double mean_dy, slope;
        gradient_factors(rows, c, count, statistic(a, INVSTDS, c), &mean_dy, &slope);
        set(a.merged, a.real_dtype, c, mean_dy - slope * statistic(a, MEAN_REMAINDERS, c) + poison);
        set(a.merged, a.real_dtype, a.channels + c, slope);
    }
}
