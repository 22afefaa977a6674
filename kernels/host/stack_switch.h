// Moves between stacks without the system call that swapcontext makes at every switch.
//
// switch_between(from, to) suspends the caller at `from`, and resumes `to`.
// start_on(stack, from, main) suspends the caller at `from`, and calls `main`, which must not return, on a new stack.
#pragma once

#include <ucontext.h>

#include <array>
#include <span>

#ifdef __x86_64__

using Place = void*;  // a stack pointer

// Fibers mostly wait in the same calls. As this switch leaves by a return, the processor still predicts the returns
// from them, which makes a barrier about twice as fast as with the jumps below.
__attribute__((naked)) static void switch_between(Place& /*from*/, Place& /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
      "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void start_on(std::span<void*> stack, Place& from, void (*main)()) {
  const auto frame = stack.last<8>();  // the six registers, where the switch returns to, and that main has no caller
  frame[6] = reinterpret_cast<void*>(main);
  frame[7] = nullptr;
  Place start = frame.data();
  switch_between(from, start);
}

#else

using Place = std::array<void*, 5>;

__attribute__((noinline, no_sanitize("address"))) static void jump_to(Place& place) {
  __builtin_longjmp(place.data(), 1);
}

__attribute__((noinline, no_sanitize("address"))) static void switch_between(Place& from, Place& to) {
  if (__builtin_setjmp(from.data()) == 0) jump_to(to);
}

__attribute__((noinline, no_sanitize("address"))) static void start_on(std::span<void*> stack, Place& from,
                                                                       void (*main)()) {
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size_bytes()};
  makecontext(&start, main, 0);
  if (__builtin_setjmp(from.data()) == 0) setcontext(&start);
}

#endif
