// Runs a grid on one core. Each thread of a group is a fibre, and all take turns in a random order.

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

struct Exports { void (*run)(void*); size_t bytes; char *shared, *shared_end; };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 20, POISON = 0xFF, READY = 0, DONE = -1;

extern "C" { struct { unsigned x; } typedef Index; Index threadIdx, blockIdx; }
static struct { void* place[5]; int state; } fibres[MOST_THREADS], scheduler;
static const Exports* running;
static void* running_on;
static std::minstd_rand chance;

// These builtins switch stacks without the system call that swapcontext makes.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void hand_over(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

extern "C" void shim_pause(int state) {
  fibres[threadIdx.x].state = state;
  hand_over(fibres[threadIdx.x].place, scheduler.place);
}

static void live() {
  for (;;) shim_pause(DONE), running->run(running_on);
}

__attribute__((noinline)) static void give_birth(unsigned thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES - 64 * thread};
  makecontext(&context, live, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler.place)) setcontext(&context);
}

static std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  return order;
}

// False if the threads of a group do not all meet at the same barriers.
static bool run_grid(const Exports* kernel, void* arguments, unsigned groups, unsigned threads) {
  static unsigned born;
  while (born < threads) give_birth(born++);
  running = kernel, running_on = arguments;
  auto order = shuffled(threads);
  for (unsigned group : shuffled(groups)) {
    blockIdx.x = group;
    memset(kernel->shared, POISON, kernel->shared_end - kernel->shared);
    do {
      std::reverse(order.begin(), order.end());
      std::rotate(order.begin(), order.begin() + chance() % threads, order.end());
      for (unsigned thread : order) fibres[thread].state = READY;
      for (bool more = true; std::exchange(more, false);)
        for (unsigned thread : order)
          if (fibres[thread].state == READY) {
            threadIdx.x = thread, more = true;
            hand_over(scheduler.place, fibres[thread].place);
          }
      for (unsigned thread : order)
        if (fibres[thread].state != fibres[0].state) return born = 0, false;
    } while (fibres[0].state != DONE);
  }
  return true;
}
