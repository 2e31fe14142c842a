// An allgather between the devices of one node, through host memory that each has registered. One block runs it.
//
// In a round each rank writes its row, fences, marks its slot with the round's number, waits for the same mark from
// every peer, and reads their rows. Two slots suffice: a rank sends round n + 2 only after all peers have sent n + 1,
// which each does after reading n. Host memory gets only loads, stores and fences, since PCIe has no atomic addition.
//
// A fault ends the mailbox for good, and nobody sends after it. Its word holds the first round that it voids. Whoever
// sets it has finished the round before, which all have therefore sent. So a device that lags still gets that right.

typedef unsigned long long Round;

// These three are as in mailbox_memory.py.
struct alignas(LINE_BYTES) Line {
    volatile Round mark, has_left;
    volatile float header[HEADER_WORDS];
};

struct Slot {
    Line line;
    char row[ROW_BYTES];
};

struct Box {
    Line report;  // marked once this rank has failed, with the header of that call
    Slot slots[2];
};

// In the device's own memory, so that a replayed graph counts too.
struct Progress {
    volatile Round rounds;
    unsigned is_busy;
};

#define READS 16  // that each thread has in flight, as each takes a microsecond or so

__device__ long long nanoseconds() {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// The boxes follow the fault word.
__device__ Box& box(const Exchange& a, long long rank) { return ((Box*)(a.fault + 1))[rank]; }
__device__ Slot& slot(const Exchange& a, long long rank, Round round) { return box(a, rank).slots[round % 2]; }

__device__ bool fail(const Exchange& a, Round round, Round cause, long long peer) {
    if (!a.fault->mark) a.fault->mark = round << 24 | cause << 16 | a.rank << 8 | peer;
    return false;
}

__device__ bool is_void(const Exchange& a, Round round) {
    const Round fault = a.fault->mark;
    return fault && fault >> 24 <= round;
}

// The hosts compare no headers when a graph is replayed, so the devices always do.
__device__ bool await(const Exchange& a, Round round, long long peer) {
    const Line& line = slot(a, peer, round).line;
    for (const long long start = nanoseconds(); line.mark != round;) {
        if (is_void(a, round)) return false;
        if (nanoseconds() - start > a.patience) return fail(a, round, LATE, peer);
    }
    __threadfence_system();
    bool is_same = true;
    EACH(word, CHECKED_WORDS) is_same &= line.header[word] == (float)a.header[word];
    return is_same || fail(a, round, OTHER_CALL, peer);
}

template <class Word> __device__ void write_row(const Exchange& a, Round round, long long done, unsigned words) {
    const Word* message = (const Word*)(a.message + done);
    Word *sent = (Word*)slot(a, a.rank, round).row, *kept = (Word*)(a.rows + a.rank * a.bytes + done);
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x) sent[i] = kept[i] = message[i];
    if (threadIdx.x < HEADER_WORDS) slot(a, a.rank, round).line.header[threadIdx.x] = a.header[threadIdx.x];
}

__device__ void mark_row(const Exchange& a, Round round) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        slot(a, a.rank, round).line.mark = round;
    }
    __syncthreads();  // or the threads of its warp that wait could hold that one up
}

template <class Word> __device__ void read_rows(const Exchange& a, Round round, long long done, unsigned words) {
    const unsigned total = (a.ranks - 1) * words;
    for (unsigned first = threadIdx.x; first < total; first += READS * blockDim.x) {
        Word loaded[READS];
        EACH(u, READS) {
            const unsigned i = first + u * blockDim.x, peer = i / words + (i / words >= a.rank);
            if (i < total) loaded[u] = ((const volatile Word*)slot(a, peer, round).row)[i % words];
        }
        EACH(u, READS) {
            const unsigned i = first + u * blockDim.x, peer = i / words + (i / words >= a.rank);
            if (i < total) ((Word*)(a.rows + peer * a.bytes + done))[i % words] = loaded[u];
        }
    }
}

// A round for each piece of the message.
template <class Word> __device__ bool run_rounds(const Exchange& a, Round& round) {
    const unsigned t = threadIdx.x;
    long long done = 0;
    do {
        const unsigned words = (a.bytes - done < ROW_BYTES ? a.bytes - done : ROW_BYTES) / sizeof(Word);
        round++;
        write_row<Word>(a, round, done, words);
        mark_row(a, round);
        if (!__syncthreads_and(t >= a.ranks || t == a.rank || await(a, round, t))) return false;
        read_rows<Word>(a, round, done, words);
    } while ((done += ROW_BYTES) < a.bytes);
    __syncthreads();
    return __syncthreads_and(t != 0 || !is_void(a, round));
}

// NaN in every float dtype, which spares the buffers. The host learns of it from the report.
__device__ void void_rows(const Exchange& a) {
    for (long long i = threadIdx.x; i < a.ranks * a.bytes; i += blockDim.x) a.rows[i] = (char)0xff;
    Line& report = box(a, a.rank).report;
    if (threadIdx.x != 0 || report.mark) return;
    for (int word = 0; word < HEADER_WORDS; word++) report.header[word] = a.header[word];
    __threadfence_system();
    report.mark = 1;
}

// All threads of one block must call it. A layer's message is of whole float64 words, and needs no other alignment.
template <bool ANY_ALIGNMENT> __device__ void exchange(const Exchange& a) {
    // Each rank needs one order of exchanges, which graphs that are replayed on two streams do not have.
    const bool is_first = threadIdx.x == 0;
    const bool has_turn =
        __syncthreads_and(!is_first || !atomicExch(&a.progress->is_busy, 1u) || fail(a, 0, OVERLAP, a.rank));
    Round round = a.progress->rounds;
    const unsigned long long alignment = (unsigned long long)a.message | (unsigned long long)a.rows | a.bytes;
    bool has_all = has_turn && __syncthreads_and(!is_first || !a.fault->mark);
    if (has_all && (!ANY_ALIGNMENT || alignment % 8 == 0)) has_all = run_rounds<unsigned long long>(a, round);
    else if (has_all && alignment % 4 == 0) has_all = run_rounds<unsigned>(a, round);
    else if (has_all) has_all = run_rounds<unsigned char>(a, round);
    if (!has_all) void_rows(a);
    __syncthreads();
    if (has_turn && is_first) {
        a.progress->rounds = round;
        __threadfence();
        atomicExch(&a.progress->is_busy, 0u);
    }
}

KERNEL gather(Exchange a) { exchange<true>(a); }

// It takes its turn on the stream, so that the exchanges before it are finished on every rank.
KERNEL leave(Exchange a) {
    if (threadIdx.x != 0) return;
    fail(a, a.progress->rounds + 1, GONE, a.rank);
    __threadfence_system();
    box(a, a.rank).report.has_left = 1;
}
