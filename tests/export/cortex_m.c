/* What a Cortex-M needs before `main`, and printing through the debugger (semihosting). */
#include <stdint.h>

int main(void);

static void ask_host(int what, const void *argument) {
    register int r0 __asm__("r0") = what;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void print(const char *text) { ask_host(0x04, text); }

static void finish(int code) { ask_host(0x18, (void *)(code ? 0x20023 : 0x20026)); }
static void fault(void) { finish(1); }

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* switch the floating-point unit on */
    __asm__ volatile("dsb; isb");
    finish(main());
}

/* The stack starts at the end of the board's second block of memory. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, reset, fault, fault,
};
