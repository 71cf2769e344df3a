"""Every tuning constant of the compiler, each with its unit and its reason.

None decides whether a result is right. Those that cut sums into blocks decide its last bits, so
none of them depends on the number of threads. Work is counted in instructions on one element each,
of which a core does 30 to 100 million in a millisecond; see `cost.py`.

Read them as `tuning.NAME`: the fuzzer lowers some, so that small programs get large ones' plans.
"""

# Materialisation and fusion
MAX_COST = 200  # instructions in one loop body. LLVM's time grows faster than its size
MAX_NODES = 100  # nodes in one expression, which also bounds how deep lowering recurses
MAX_READERS = 8  # places where one node is computed again, however cheap it is
ROUND_TRIP = 6  # instructions that a store and a later load cost. Cheaper values are recomputed
FAR_TRIP = 32  # and so many, if the tensor outgrows the caches
EXTRA_LOAD = 4  # instructions for each further buffer that a recomputation reads
MAX_PIECES = 8  # operands of a concatenation that is read through predicates: each costs a load
MAX_COLUMNS = 16  # of a last axis whose places are each a value of their own, as in a state vector
MAX_STAGES = 64  # operands of a concatenation whose nests are ordered and fused one by one
MAX_STREAMS = 24  # loads and stores in one nest. Each takes an integer register
OWN_PLAN_WORK = 1 << 20  # elements, from which programs with other short axes share no plan
LOOK_BACK = 6  # of the latest stages that fusion tries, which keeps it linear

# Threads
SERIAL_WORK = 1 << 18  # below this, waking a thread gains nothing
BLOCK_WORK = 1 << 16  # the least for one block, beside which its call costs little
BLOCKS = 64  # that a large nest is cut into, whatever the threads: as many as users have cores
HEAVY_WORK = 1 << 25  # from here on, having that many blocks matters more than sharing a launch
BLOCK_BYTES = 64 << 10  # that a block of several nests touches, so that it stays near L1
MIN_ROWS = 8  # that the nests of one launch have in common, or its blocks would be too few
STRIP_BYTES = 256  # of each row that a block writes, where rows are cut: four cache lines
SCAN_CHUNK = 1024  # terms of a scan that start from zero, so that threads can share a line
ROWS_PER_PARTIAL = 32  # terms for each partial result, so that those are small beside the input
ROWS_PER_GEMM = 64  # of a matmul in one block, which packs all of B for them

# SIMD loops
SHORT = 4  # steps. A loop this short is unrolled, and a stride this short is shuffled
FIXED_EXTENT = 16  # steps. Under `jit`, a loop this short has its length compiled in
SUM_CHUNK = 256  # terms of a long sum that are added up by themselves, so that it does not drift
MAX_SPANNED = 6  # vectors. A loop over so few costs more than its steps do
SHORT_ROW = 8  # vectors. In a loop over so few, a masked one takes much of the time
LATENCY_BOUND = range(20, 64)  # instructions. Two copies hide such a body's latency; more spill
MIN_SEGMENT = 16  # steps. A loop that would break more often is not partitioned
STRIP_TILE = 1 << 12  # elements that may be swept in vertical strips, and still stay in L1
RARITY = 16  # guarded loops are costed as if they ran once in so many times
MAX_LOOPS = 4  # in a kernel. Outer ones are coalesced through tables, to keep its code short
TABLE_STEPS = 16, 1024, 1 << 16  # of a coalesced loop: worth a table, enough, and too many

# Loops and branches
FUEL = 1 << 27  # the work after which a loop returns to its host for Ctrl-C: some milliseconds
SERIAL_STEP = 1 << 20  # work. A lighter nest in a loop gains more from one cache than two cores
MAX_REGISTERS = 16  # elements of a tensor that a routine keeps in scalar registers
MAX_UNROLLED = 256  # instructions of a nest that is written out, as a 4 x 4 matmul is
MAX_INLINED_GEMM = 8192  # multiplications. From here on, a microkernel repays its launch
MAX_ROUTINE = 3000  # instructions in one routine, since threads cannot share its compilation
MISPREDICTION = 20  # instructions. A branch whose sides have no more runs both, and selects

# Prefetching
NEAR_BYTES = 2048  # ahead of a loop that streams: about the latency of memory
LEAD_BYTES = range(4 << 10, 256 << 10)  # ahead of a transposition: in time, and still in L2
LONG_RUN = 256  # elements. The hardware's prefetcher has no time to learn a shorter one
ROWS_AHEAD = 8  # rows, where they are a long stride apart or in no order
MAX_PREFETCHED = 16  # buffers. Each takes a register, and a launch may touch hundreds

# GEMM, after BLIS, and GEMV
MIN_GEMM = 2048  # multiplications. Below this, a register tile does not repay its set-up
SHALLOW = 32  # steps of depth that hide nothing behind them; four times that is deep
L1_OPERAND_BYTES = 28 << 10  # a B that stays in L1 needs no packing
MAX_DEPTH = 1536  # of a cache block. Deeper matmuls keep partial tiles in scratch
MIN_COLUMNS = 128  # of a cache block, since all of A is read once for each
ROWS_PER_PASS = 2048  # of those partial tiles, which bounds the scratch
STRIPS = 8  # of a transposed A that are packed together, so that its cache lines are read once
MIN_GRAM = 768  # rows and columns of a matrix whose product with its transpose is worth mirroring
GRAM_PANELS = 4  # of that product, which leave 5/8 of its work
GEMV_ROWS = 6, 16  # of A, up to which B is not worth packing: any B, and one that outgrows L2
L2_OPERAND = 1 << 17  # elements. A larger B comes from memory at every call
SHARED_MATRIX_BYTES = 4 << 20  # from which two products with vectors read a matrix only once
MAX_DOT = 1 << 14  # terms. A longer dot product needs its sum cut into chunks
GEMV_COLUMNS = 384, 2352  # whose sums stay in L1, where B lies by columns, and by rows
TILE_SHAPES = {  # rows by vectors, for each number of registers: all that fit and hide the loads
    32: [(6, 4), (8, 3), (7, 3), (10, 2), (8, 2), (7, 2), (8, 1), (4, 4), (4, 5)],
    16: [(6, 2), (4, 3), (8, 1), (4, 2)],
    14: [(4, 2), (8, 1)],  # with no FMA, each product takes a register too
}

# Other microkernels
KEYS = 96  # in a block of attention: a multiple of every tile's rows, whose scores stay in L1
QUERIES = 128  # that a thread takes at a time, where there are too few heads to share out
FFT_LINE = 128, 8192  # points. From the first, few lines are folded; past the second, any are
STACKED_SIDE = 32  # of matrices that are factorised side by side. Larger ones outgrow L1
ELIMINATED_SIDE = 1024  # of an LU on one thread: half without AVX-512, and twice for solves
MIN_STACK = 8  # matrices. Fewer would leave most lanes idle
SHARED_SORT = 1 << 14  # results of one line, which repay each thread's pass over all of it
MAX_SORT_SHARDS = 16  # threads on one line. With more, those passes outweigh the sorting
SHARDED_WIDTH = 8  # elements of a scatter's row, times threads, that repay filtering the indices
SPARSITY = 4  # rows of a table for each that is written, from which an update skips the others
BINS = 8  # copies of a histogram, and so the threads that can share it
SPARSE_BLOCK = 2048  # entries and rows of a sparse product, times vectors, that repay a block
SPARSE_PARTIAL = 4  # entries for each column, from which a transposed product repays a partial sum
SPARSE_VECTORS = 8  # sums of a sparse product in registers: half of those that AVX2 has
QUANTIZED_TILES = (5, 2), (12, 2)  # rows by vectors of a quantised product: 16 and 32 registers
QUANTIZED_BLOCK = 1 << 15  # codes times rows of a quantised product, that repay a block
QUANTIZED_ROW_BYTES = 96 << 10  # of its input that meet one panel after another, from L2
SCATTER_CHUNK = 512  # indices that are filtered at a time. Their list stays in L1

# GPUs
GPU_THREADS = 1 << 15  # that keep a large GPU busy
GPU_TERMS = 32, 4096  # of a sum, for one thread: fewer waste it, and more drift
GPU_PARTIALS = 1024  # results of a sum that is cut, which one workgroup then adds up
GPU_TILE = 16  # a workgroup is a square of so many threads, and a tile of a matmul is as deep
GPU_FEATURES = 256  # of attention. A thread keeps a sixteenth of them in registers
MIN_CUBLAS = 1 << 20  # multiplications. Below this, one fused kernel is taken to beat two launches
