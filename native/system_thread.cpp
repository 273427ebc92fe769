#include "system_thread.h"

#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

#if defined(_WIN32)
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <process.h>
#include <windows.h>
#elif defined(__APPLE__)
#include <mach/mach.h>
#include <pthread/qos.h>
#else
#include <sched.h>
#endif

namespace outrider {
namespace {

struct Stack {
  uintptr_t low, high;
};

void run_body(void* body) noexcept { (*static_cast<std::function<void()>*>(body))(); }

#if defined(_WIN32)

unsigned __stdcall start(void* body) {
  run_body(body);
  return 0;
}

Stack find_stack() {
  ULONG_PTR low, high;
  GetCurrentThreadStackLimits(&low, &high);
  return {low, high};
}

#else

void* start(void* body) {
  run_body(body);
  return nullptr;
}

Stack find_stack() {
#if defined(__APPLE__)
  const auto high = reinterpret_cast<uintptr_t>(pthread_get_stackaddr_np(pthread_self()));
  return {high - pthread_get_stacksize_np(pthread_self()), high};
#else
  void* low = nullptr;
  size_t bytes = 0;
#ifdef __linux__
  if (pthread_attr_t attributes; pthread_getattr_np(pthread_self(), &attributes) == 0) {
    pthread_attr_getstack(&attributes, &low, &bytes);
    pthread_attr_destroy(&attributes);
  }
#endif
  return {reinterpret_cast<uintptr_t>(low), reinterpret_cast<uintptr_t>(low) + bytes};
#endif
}

#endif

}  // namespace

#ifdef _WIN32

SystemThread::SystemThread(std::function<void()> body) : body_(std::move(body)) {
  handle_ = reinterpret_cast<void*>(
      _beginthreadex(nullptr, kStackBytes, start, &body_, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr));
  if (!handle_) throw std::system_error(errno, std::generic_category());
}

SystemThread::~SystemThread() {
  WaitForSingleObject(handle_, INFINITE);
  CloseHandle(handle_);
}

#else

SystemThread::SystemThread(std::function<void()> body) : body_(std::move(body)) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const int error = pthread_create(&handle_, &attributes, start, &body_);
  pthread_attr_destroy(&attributes);
  if (error) throw std::system_error(error, std::generic_category());
}

SystemThread::~SystemThread() { pthread_join(handle_, nullptr); }

#endif

void SystemThread::bind([[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  std::vector<cpu_set_t> sets(8);  // Linux numbers up to 8,192 processors
  const size_t bytes = sets.size() * sizeof sets[0];
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, sets.data());  // it ignores one that is out of range
  pthread_setaffinity_np(handle_, bytes, sets.data());
#endif
}

size_t this_thread::free_stack_bytes() {
  thread_local const Stack stack = find_stack();  // on Linux's main thread, that reads a file
  const auto here = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  return stack.low <= here && here < stack.high ? here - stack.low : 0;
}

void this_thread::prefer_fast_cores() {
  thread_local bool has_asked = false;
  if (std::exchange(has_asked, true)) return;
#if defined(_WIN32)
  // THREAD_POWER_THROTTLING_STATE, which older MinGW lacks: in version 1, set the throttling of speed to off.
  ULONG state[] = {1, 1, 0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, state, sizeof state);
#elif defined(__APPLE__)
  const qos_class_t given = qos_class_self();  // any other class was someone's choice
  if (given == QOS_CLASS_DEFAULT || given == QOS_CLASS_UNSPECIFIED)
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}

void this_thread::yield() {
#if defined(_WIN32)
  SwitchToThread();
#elif defined(__APPLE__)
  thread_switch(MACH_PORT_NULL, SWITCH_OPTION_NONE, 0);  // sched_yield would also drop its priority to the lowest
#else
  sched_yield();
#endif
}

}  // namespace outrider
