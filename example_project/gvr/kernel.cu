// Exact top-k by Guess-Verify-Refine. One block takes one row. `reference.py` has the same steps in NumPy.
//
// A score and its column make one key, so no two keys of a row are equal. A plateau is then as easy to cut as any
// other scores, and the k greatest keys are the one right answer, whatever the guess was.
//
// The host defines THREADS, BLOCKS (that share a multiprocessor), CAPACITY (of the candidate buffer), LOADS (of four
// scores, that a thread has in flight), GUESSES (0 if every row fits the buffer), MANTISSA (23, or 10 or 7 for
// fp16 or bf16) and PLAIN (1 if `next_n` and `ratio` are both 1, which saves a register and the divisions).
// All threads of a block call each function that takes `Shared`. Only `sum_before` gives them different results.

using Key = unsigned long long;

constexpr int MAX_K = 2048;
constexpr int COLUMN_BITS = 18, KEY_BITS = 32 + COLUMN_BITS, LAST_COLUMN = (1 << COLUMN_BITS) - 1;
constexpr int DIGIT_BITS = 10, BINS = 1 << DIGIT_BITS, BINS_EACH = BINS / THREADS;
constexpr int SAMPLE = 4 * THREADS, WARPS = THREADS / 32;
constexpr unsigned INF = 0x7f800000, SIGN = 0x80000000, ALL_LANES = 0xffffffff;
static_assert(KEY_BITS % DIGIT_BITS == 0 && BINS % THREADS == 0 && THREADS % 32 == 0 && LOADS <= 8);
static_assert(!GUESSES || SAMPLE <= CAPACITY, "the buffer must hold the sample");

// ---- Scores ----

// Every fp16 and bf16 score is a float too, so only the loads know the dtype.
#if MANTISSA == 23
using Score = float;

__device__ float load(const Score* score) { return __ldg(score); }

__device__ float4 load_quad(const Score* quads, int place) {
    return __ldg(reinterpret_cast<const float4*>(quads) + place);
}
#else
using Score = unsigned short;

__device__ float widen(Score bits) {
    if (MANTISSA == 7) return __uint_as_float(unsigned(bits) << 16);
    float score;
    asm("cvt.f32.f16 %0, %1;" : "=f"(score) : "h"(bits));
    return score;
}

__device__ float load(const Score* score) { return widen(__ldg(score)); }

__device__ float4 load_quad(const Score* quads, int place) {
    const ushort4 bits = __ldg(reinterpret_cast<const ushort4*>(quads) + place);
    return {widen(bits.x), widen(bits.y), widen(bits.z), widen(bits.w)};
}
#endif

struct Row {
    const Score* scores;
    int length;
};

struct Shared {
    int bins[BINS];  // all zero between two rounds of `find_cutoff`
    int warp_sums[WARPS];
    int digit, above, within;  // the outcome of a round
    int count, written;
    Key worst_hinted;
};

extern __shared__ Key buffer[];  // CAPACITY keys: first the sample, then the candidates

// ---- Keys ----

// Ranks count up from -inf at 0, without gaps. Both zeros have the rank INF, and all NaNs the one above +inf.
__device__ Key key_of(float score, int column) {
    unsigned bits = __float_as_uint(score), size = bits & ~SIGN;
    unsigned rank = size > INF ? 2 * INF + 1 : bits & SIGN ? INF - size : INF + size;
    return Key(rank) << COLUMN_BITS | unsigned(LAST_COLUMN - column);
}

// The score of this rank, or +inf if there is none.
__device__ float bar_at(unsigned rank) {
    return __uint_as_float(rank < INF ? SIGN | (INF - rank) : min(rank - INF, INF));
}

__device__ int column_of(Key key) { return LAST_COLUMN - int(key & LAST_COLUMN); }

__device__ Key key_at(Row row, int column) { return key_of(load(row.scores + column), column); }

// Two sources of keys for `find_cutoff`.
struct RowKeys {
    Row row;
    template <class Visit>
    __device__ void for_each(Visit visit) const {
#pragma unroll 8
        for (int column = threadIdx.x; column < row.length; column += THREADS) visit(key_at(row, column));
    }
};

struct BufferKeys {
    int count;
    template <class Visit>
    __device__ void for_each(Visit visit) const {
        for (int slot = threadIdx.x; slot < count; slot += THREADS) visit(buffer[slot]);
    }
};

// ---- Radix selection ----

// The sum of `value` over the threads before this one. A barrier must come between two calls.
__device__ int sum_before(Shared& shared, int value) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int sum = value;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += earlier;
    }
    if (lane == 31) shared.warp_sums[warp] = sum;
    __syncthreads();
    return sum - value + __reduce_add_sync(ALL_LANES, lane < warp ? shared.warp_sums[lane] : 0);
}

// A cutoff that from `least` to `most` of the keys reach. There must be at least `least` keys.
// Each round fixes one more digit of the key at place `least`. Keys differ, so the last round always succeeds.
template <class Keys>
__device__ Key find_cutoff(Shared& shared, Keys keys, int least, int most) {
    Key prefix = 0;
    int above = 0;  // keys whose leading digits beat the prefix
    for (int shift = KEY_BITS - DIGIT_BITS;; shift -= DIGIT_BITS) {
        keys.for_each([&](Key key) {
            Key digits = key >> shift;
            if (digits >> DIGIT_BITS == prefix) atomicAdd(&shared.bins[digits % BINS], 1);
        });
        __syncthreads();

        const int top = BINS - 1 - threadIdx.x * BINS_EACH;
        int counts[BINS_EACH], total = 0;
#pragma unroll
        for (int i = 0; i < BINS_EACH; ++i) {
            total += counts[i] = shared.bins[top - i];
            shared.bins[top - i] = 0;
        }
        int better = above + sum_before(shared, total);
#pragma unroll
        for (int i = 0; i < BINS_EACH; ++i) {
            if (better < least && least <= better + counts[i]) {
                shared.digit = top - i;
                shared.above = better;
                shared.within = counts[i];
            }
            better += counts[i];
        }
        __syncthreads();

        prefix = prefix << DIGIT_BITS | shared.digit;
        above = shared.above;
        if (above + shared.within <= most || shift == 0) return prefix << shift;
    }
}

// ---- Guess ----

// Four neighbours from each of THREADS equal parts of the row. Their offset is scrambled, in case the scores repeat.
__device__ void take_sample(Row row) {
    const unsigned thread = threadIdx.x, scrambled = (thread * thread + thread) * 2654435761u >> 16;
    const int column = thread * row.length / THREADS + scrambled % (row.length / THREADS - 3);
#pragma unroll
    for (int i = 0; i < 4; ++i) buffer[i * THREADS + thread] = key_at(row, column + i);
}

// The sample's key at about this place from the top.
__device__ Key guess_from_sample(Shared& shared, Row row, int place) {
    take_sample(row);
    return find_cutoff(shared, BufferKeys{SAMPLE}, place, place + place / 8);
}

// The worst hinted key, which k keys reach if the hinted columns differ. It is 0, for no guess, if a column is outside
// the row, or if the sample's key at `place` is the tighter guess.
__device__ Key guess_from_hint(Shared& shared, Row row, const int* hint, int k, int place) {
    Key worst = ~Key(0);
#pragma unroll
    for (int first = 0; first < MAX_K; first += THREADS) {  // It has no branch, so its loads overlap.
        const int column = hint[min(first + int(threadIdx.x), k - 1)], inside = max(0, min(column, row.length - 1));
        worst = min(worst, key_at(row, inside) * (column == inside));
    }
    take_sample(row);
#pragma unroll
    for (int step = 1; step < 32; step *= 2) worst = min(worst, __shfl_xor_sync(ALL_LANES, worst, step));
    if (threadIdx.x % 32 == 0) atomicMin(&shared.worst_hinted, worst);
    __syncthreads();

    worst = shared.worst_hinted;
    int reached = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) reached += __syncthreads_count(buffer[i * THREADS + threadIdx.x] >= worst);
    return reached <= place ? worst : 0;
}

// ---- Verify ----

// The exact number of keys that reach the cutoff. As many as fit are in the buffer.
// This is the one read of the row. A float comparison rules most scores out, and only the rest are made into keys.
__device__ int collect(Shared& shared, Row row, Key cutoff) {
    const int thread = threadIdx.x;
    if (thread == 0) shared.count = 0;
    __syncthreads();
    const auto consider = [&](int column) {
        const Key key = key_at(row, column);
        if (key < cutoff) return;
        const int slot = atomicAdd(&shared.count, 1);
        if (slot < CAPACITY) buffer[slot] = key;
    };

    // The row is a head of up to 3 scores, then aligned quads, then a tail of up to 3.
    const int head = -reinterpret_cast<unsigned long long>(row.scores) / sizeof(Score) % 4;
    const int quads = (row.length - head) / 4, tail = head + 4 * quads;
    const Score* aligned = row.scores + head;
    if (thread < head) consider(thread);
    if (tail + thread < row.length) consider(tail + thread);

    // Past the cutoff's column a tie is not enough, so the bar is the next float. No NaN is below a bar.
    const float early_bar = bar_at(cutoff >> COLUMN_BITS), late_bar = bar_at((cutoff >> COLUMN_BITS) + 1);
    const int last_tie = column_of(cutoff);
    for (int first = thread; first < quads; first += LOADS * THREADS) {
        float4 loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) loaded[i] = load_quad(aligned, min(first + i * THREADS, quads - 1));
        unsigned hopeful = 0;  // a bit for each score
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const float bar = head + 4 * (first + i * THREADS) <= last_tie ? early_bar : late_bar;
            const float quad[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
            for (int j = 0; j < 4; ++j)
                if (!(quad[j] < bar)) hopeful |= 1u << (4 * i + j);
        }
        for (; hopeful; hopeful &= hopeful - 1) {
            const unsigned bit = __ffs(hopeful) - 1;
            const int column = head + 4 * (first + bit / 4 * THREADS) + bit % 4;
            if (column < tail) consider(column);
        }
    }
    __syncthreads();
    const int count = shared.count;
    __syncthreads();  // before the next call clears it
    return count;
}

// Fills the buffer with the row's best keys, from k to CAPACITY of them, and returns their number.
__device__ int gather_candidates(Shared& shared, Row row, const int* hint, int k) {
    if (!GUESSES || row.length <= CAPACITY) {
        RowKeys{row}.for_each([](Key key) { buffer[column_of(key)] = key; });
        return row.length;
    }
    const auto is_safe = [=](int count) { return k <= count && count <= CAPACITY; };
    const float share = float(k) * SAMPLE / row.length;  // the winners that a sample holds, on average
    int place = min(int(share + 4 * sqrtf(share)) + 4, SAMPLE);  // four standard deviations more
    if (const Key cutoff = hint ? guess_from_hint(shared, row, hint, k, place) : 0) {
        const int count = collect(shared, row, cutoff);
        if (is_safe(count)) return count;
    }
#pragma unroll 1
    for (int attempt = 0; attempt < 2; ++attempt) {
        const int count = collect(shared, row, guess_from_sample(shared, row, place));
        if (is_safe(count)) return count;
        // Aim for the middle of the safe counts. The sampled key reached the guess, so the count is not 0.
        place = min(place * (k + CAPACITY) / (2 * count) + 1, SAMPLE);
    }
    return collect(shared, row, find_cutoff(shared, RowKeys{row}, k, CAPACITY));
}

// ---- The kernel ----

// `next_n` rows in a run are one request, and share its length and its hint. Each sees one more token than the row
// before it, and `ratio` tokens make a column.
__device__ int columns_seen(const int* lengths, unsigned number, int width, int next_n, int ratio) {
    if (PLAIN) return lengths ? max(0, min(lengths[number], width)) : width;
    const int unseen = next_n - 1 - number % next_n, tokens = lengths ? lengths[number / next_n] : width * ratio;
    return min((max(tokens, unseen) - unseen) / ratio, width);
}

// `lengths` and `hints` may be null. A thread reads only its own slots of the buffer (slot % THREADS is its number),
// except across the barriers in `collect`.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
gvr_topk(const Score* scores, const int* lengths, const int* hints, int* indices, long long stride, int width, int k,
         int next_n, int ratio) {
    __shared__ Shared shared;
    const long long number = blockIdx.x, request = PLAIN ? number : blockIdx.x / next_n;
    const Row row = {scores + number * stride, columns_seen(lengths, number, width, next_n, ratio)};
    int* out = indices + number * k;
    if (row.length <= k) {
        for (int slot = threadIdx.x; slot < k; slot += THREADS) out[slot] = slot < row.length ? slot : -1;
        return;
    }
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) shared.bins[bin] = 0;
    if (threadIdx.x == 0) {
        shared.written = 0;
        shared.worst_hinted = ~Key(0);
    }
    __syncthreads();

    const BufferKeys candidates = {gather_candidates(shared, row, hints ? hints + request * k : nullptr, k)};

    // Refine. Arrival decides the order of the answer, but not its set.
    const Key cutoff = find_cutoff(shared, candidates, k, k);
    candidates.for_each([&](Key key) {
        if (key >= cutoff) out[atomicAdd(&shared.written, 1)] = column_of(key);
    });
}
