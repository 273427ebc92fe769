// What the thread pool needs of the operating system, and std::thread does not give.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace outrider {

// A thread with a large stack. A std::thread gets 512 KiB on macOS, and 128 KiB with musl.
class SystemThread {
 public:
  static constexpr size_t kStackBytes = 8 << 20;  // it takes memory only as it is used

  // Throws std::system_error if the system refuses.
  explicit SystemThread(std::function<void()> body);
  SystemThread(const SystemThread&) = delete;
  // Waits for the body to end.
  ~SystemThread();

  // Keeps the thread to these logical processors, if the system lets it. Only Linux is asked.
  void bind(const std::vector<int>& cpus);

 private:
  std::function<void()> body_;
#ifdef _WIN32
  void* handle_;
#else
  pthread_t handle_;
#endif
};

namespace this_thread {

// The room below the caller's frame, or 0 if that is unknown.
size_t free_stack_bytes();

// Says that a user waits for this thread. Else macOS and Windows may move it to an efficiency core.
void prefer_fast_cores();

// Offers the core to another thread.
void yield();

}  // namespace this_thread
}  // namespace outrider
