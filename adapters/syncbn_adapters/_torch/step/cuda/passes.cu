// The passes over the activations: sum and apply, each way. They are compiled for one `Kind` of kernels.py:
//
//   DTYPE, ACTIVATION   as they say
//   PACK                the values in one load
//   CHANNELS_LAST       whether those belong to adjacent channels, or to one
//   HAS_EXTRAS          whether there may be a mask or a residual

typedef Dtype<DTYPE> Values;
typedef Values::Real Real;

#define OWNED (CHANNELS_LAST ? PACK : 1)  // channels of a thread
#define OWNER(v) (CHANNELS_LAST ? v : 0)  // of a pack's value

struct alignas(sizeof(Values::Stored) * PACK) Pack {
    Values::Stored values[PACK];
    __device__ Real operator[](int v) const { return Values::widen(values[v]); }
};

struct alignas(PACK / OWNED) MaskPack {
    unsigned char values[PACK / OWNED];
};

// A block has a tile of channels, and shares their positions with the other parts of that tile. Its threads stand in
// lanes, each with its own channels, and in levels, each with its own positions. Neighbours read adjacent memory.
struct Place {
    unsigned tile, part, parts, lane, lanes, level, levels;
    long long channel;

    __device__ Place(const Call& a, unsigned block) : parts(gridDim.x / (unsigned)a.tiles), lanes(a.lanes) {
        tile = block % (unsigned)a.tiles, part = block / (unsigned)a.tiles, levels = THREADS / lanes;
        lane = CHANNELS_LAST ? threadIdx.x % lanes : threadIdx.x / levels;
        level = CHANNELS_LAST ? threadIdx.x / lanes : threadIdx.x % levels;
        channel = ((long long)tile * lanes + lane) * OWNED;
        if (lane >= lanes || channel >= a.channels) level = levels;
    }

    __device__ bool is_idle() const { return level >= levels; }
};

// What a thread has in flight at once.
struct Loads {
    int count;
    long long offsets[IN_FLIGHT];
    Pack x[IN_FLIGHT], dy[IN_FLIGHT], extra[IN_FLIGHT];  // the last is the residual, or the output in its place
    MaskPack mask[IN_FLIGHT];

    __device__ bool is_kept(const Call& a, int u, int v) const {
        return !HAS_EXTRAS || !a.mask || mask[u].values[CHANNELS_LAST ? 0 : v];
    }
};

// Unrolled by force: the compiler gives up on a long body, and would then keep the loads in local memory.
template <int U = 0, class Use> __device__ __forceinline__ void each_load(const Loads& loads, Use use) {
    if (U < loads.count) use(U);
    if constexpr (U + 1 < IN_FLIGHT) each_load<U + 1>(loads, use);
}

// Through a thread's positions, which count in packs. Nothing is divided on the way, so 64 bits cost little.
// The sums go from the end and the other passes from the start, so that each begins with what is still in the cache.
template <bool FROM_THE_END> struct Walk {
    long long position, positions, step;
    long long origin, offset, offset_step;
    long long within, within_step, run, to_next_run;  // a run is one channel's adjacent packs

    __device__ Walk(const Call& a, const Place& at) : run(CHANNELS_LAST ? 1 : a.inner / PACK) {
        const long long row = a.channels / OWNED * run;
        position = (long long)at.part * at.levels + at.level, step = (long long)at.parts * at.levels;
        positions = at.is_idle() ? 0 : a.outer * run;
        origin = at.channel / OWNED * run + (FROM_THE_END ? (a.outer - 1) * row + run - 1 : 0);
        within = position % run, within_step = step % run, to_next_run = row - run;
        offset = position / run * row + within, offset_step = step / run * row + within_step;
    }

    template <bool BACKWARD> __device__ bool load(const Call& a, Loads& loads) {
        const Pack* extra = (const Pack*)(BACKWARD && a.y ? a.y : a.residual);
        loads.count = 0;
        EACH(u, IN_FLIGHT) {
            const long long i = loads.offsets[u] = FROM_THE_END ? origin - offset : origin + offset;
            if (position < positions) {
                loads.count++;
                loads.x[u] = ((const Pack*)a.x)[i];
                if (BACKWARD) loads.dy[u] = ((const Pack*)a.dy)[i];
                if (HAS_EXTRAS && extra) loads.extra[u] = extra[i];
                if (HAS_EXTRAS && a.mask)
                    loads.mask[u] = ((const MaskPack*)a.mask)[FROM_THE_END ? positions - 1 - position : position];
            }
            position += step, offset += offset_step;
            if (!CHANNELS_LAST && (within += within_step) >= run) within -= run, offset += to_next_run;
        }
        return loads.count;
    }
};

// A thread's channels of the statistics. Without any, it leaves a value as it is.
struct Norm {
    Real mean[OWNED], scale[OWNED], shift[OWNED];

    __device__ Norm(const Call& a, const Place& at) {
        EACH(k, OWNED) {
            mean[k] = 0, scale[k] = 1, shift[k] = -0.0;
            if (!a.statistics || at.is_idle()) continue;
            const Real* own = (const Real*)a.statistics + at.channel + k;
            mean[k] = own[MEANS * a.channels], scale[k] = own[SCALES * a.channels];
            shift[k] = fma(-own[MEAN_REMAINDERS * a.channels], scale[k], own[BIASES * a.channels]);
        }
    }

    __device__ Real centred(const Loads& loads, int u, int v) const { return loads.x[u][v] - mean[OWNER(v)]; }

    // The activation's input.
    __device__ Real z(const Call& a, const Loads& loads, int u, int v, bool rounds) const {
        Real z = loads.is_kept(a, u, v) ? fma(centred(loads, u, v), scale[OWNER(v)], shift[OWNER(v)]) : 0;
        if (HAS_EXTRAS && a.residual) z = (rounds ? Values::widen(Values::narrow(z)) : z) + loads.extra[u][v];
        return rounds && ACTIVATION != NONE ? Values::widen(Values::narrow(z)) : z;
    }

    __device__ Real dz(const Call& a, const Loads& loads, int u, int v) const {
        const Real input = HAS_EXTRAS && a.y ? loads.extra[u][v] : z(a, loads, u, v, false);
        return pull_back(loads.dy[u][v], input, (Real)a.slope);
    }
};

// ---- Sum

// Of x - centre, and of its square. The centre follows the mean, so that float32 loses no digits to a large mean or to
// an outlier. It need not be exact: what it lacks stays in the offsets.
struct MomentSums {
    long long count;
    Real centre[OWNED], offsets[OWNED], squares[OWNED];

    __device__ void move(int k, Real values, Real to) {
        const Real step = to - centre[k], moved = fma(-values, step, offsets[k]);
        squares[k] = fma(-step, offsets[k] + moved, squares[k]), offsets[k] = moved, centre[k] = to;
    }

    __device__ void add(const Call& a, const Loads& loads) {
        if (!count) EACH(u, IN_FLIGHT) EACH(v, PACK)
            if (u < loads.count && loads.is_kept(a, u, v)) centre[OWNER(v)] = loads.x[u][v];
        Real sums[OWNED] = {}, of_squares[OWNED] = {};
        int kept = 0;
        EACH(u, IN_FLIGHT) if (u < loads.count) EACH(v, PACK) {
            const int k = OWNER(v);
            const Real offset = loads.is_kept(a, u, v) ? loads.x[u][v] - centre[k] : 0;
            sums[k] += offset, of_squares[k] = fma(offset, offset, of_squares[k]);
            kept += k == 0 && loads.is_kept(a, u, v);
        }
        count += kept;
        const Real values = count, share = kept ? 1 / values : 0;
        EACH(k, OWNED) {
            offsets[k] += sums[k], squares[k] += of_squares[k];
            move(k, values, fma(offsets[k], share, centre[k]));
        }
    }

    __device__ void add(MomentSums other) {
        if (!other.count) return;
        const Real values = count, others = other.count, share = others / (values + others);
        count += other.count;
        EACH(k, OWNED) {
            const Real to = fma(other.centre[k] - centre[k], share, centre[k]);
            move(k, values, to), other.move(k, others, to);
            offsets[k] += other.offsets[k], squares[k] += other.squares[k];
        }
    }
};

struct GradientSums {
    Real dz[OWNED], centred[OWNED];

    __device__ void add(const GradientSums& other) {
        EACH(k, OWNED) dz[k] += other.dz[k], centred[k] += other.centred[k];
    }
};

// Leaves each lane's total in its first level. All threads must call it.
template <class Sums> __device__ void add_up_levels(const Place& at, Sums& own) {
    __shared__ Sums handed_on[THREADS / 2];
#pragma unroll 1
    for (unsigned half = THREADS / 2; half; half /= 2) {
        if (half >= at.levels) continue;
        if (at.level >= half && at.level < 2 * half && !at.is_idle())
            handed_on[(at.level - half) * at.lanes + at.lane] = own;
        __syncthreads();
        if (at.level < half && at.level + half < at.levels) own.add(handed_on[at.level * at.lanes + at.lane]);
        __syncthreads();
    }
}

// True in the thread that ends up with a lane's total over all parts. The order of the additions is fixed, so it does
// not matter which block comes last and does them.
template <class Sums> __device__ bool add_up_parts(const Call& a, const Place& at, Sums& own) {
    add_up_levels(at, own);
    if (at.parts == 1) return at.level == 0;
    Sums* of_parts = (Sums*)a.work + (long long)at.tile * at.parts * at.lanes + at.lane;
    if (at.level == 0) of_parts[at.part * at.lanes] = own;
    if (!is_last_to_arrive(a.arrivals + at.tile, at.parts)) return false;
    own = Sums{};
    if (!at.is_idle())
        for (unsigned part = at.level; part < at.parts; part += at.levels) own.add(of_parts[part * at.lanes]);
    add_up_levels(at, own);
    return at.level == 0;
}

KERNEL sum_forward(Call a) {
    const Place at(a, gridDim.x - 1 - blockIdx.x);
    MomentSums own = {};
    Loads loads;
    for (Walk<true> walk(a, at); walk.load<false>(a, loads);) own.add(a, loads);
    write_header(a);
    if (add_up_parts(a, at, own))
        EACH(k, OWNED) write_moments(a, at.channel + k, own.count, own.centre[k], own.offsets[k], own.squares[k]);
}

KERNEL sum_backward(Call a) {
    const Place at(a, gridDim.x - 1 - blockIdx.x);
    const Norm norm(a, at);
    GradientSums own = {};
    Loads loads;
    for (Walk<true> walk(a, at); walk.load<true>(a, loads);) {
        GradientSums more = {};
        each_load(loads, [&](int u) {
            EACH(v, PACK) {
                const int k = OWNER(v);
                const bool is_kept = loads.is_kept(a, u, v);
                const Real dz = is_kept ? norm.dz(a, loads, u, v) : 0;
                more.dz[k] += dz, more.centred[k] = fma(dz, is_kept ? norm.centred(loads, u, v) : 0, more.centred[k]);
            }
        });
        own.add(more);
    }
    write_header(a);
    if (add_up_parts(a, at, own)) EACH(k, OWNED) write_gradient_sums(a, at.channel + k, own.dz[k], own.centred[k]);
}

// ---- Apply

KERNEL apply_forward(Call a) {
    const Place at(a, blockIdx.x);
    const Norm norm(a, at);
    Loads loads;
    for (Walk<false> walk(a, at); walk.load<false>(a, loads);) each_load(loads, [&](int u) {
        Pack y;
        EACH(v, PACK) y.values[v] = Values::narrow(activate(norm.z(a, loads, u, v, a.rounds_each), (Real)a.slope));
        ((Pack*)a.result)[loads.offsets[u]] = y;
    });
}

// Without a `result` it is only the residual that needs a gradient, and nothing has been merged.
KERNEL apply_backward(Call a) {
    const Place at(a, blockIdx.x);
    const Norm norm(a, at);
    Real mean_dz[OWNED] = {}, slope[OWNED] = {};
    if (a.result && !at.is_idle()) EACH(k, OWNED) {
        const Real* factors = (const Real*)a.merged + at.channel + k;
        mean_dz[k] = factors[0], slope[k] = factors[a.channels];
    }
    Loads loads;
    for (Walk<false> walk(a, at); walk.load<true>(a, loads);) each_load(loads, [&](int u) {
        Pack dx, of_z;
        EACH(v, PACK) {
            const int k = OWNER(v);
            const Real dz = norm.dz(a, loads, u, v);
            const Real gradient = norm.scale[k] * fma(-slope[k], norm.centred(loads, u, v), dz - mean_dz[k]);
            dx.values[v] = Values::narrow(loads.is_kept(a, u, v) ? gradient : 0), of_z.values[v] = Values::narrow(dz);
        }
        if (a.result) ((Pack*)a.result)[loads.offsets[u]] = dx;
        if (HAS_EXTRAS && a.dz) ((Pack*)a.dz)[loads.offsets[u]] = of_z;
    });
}
