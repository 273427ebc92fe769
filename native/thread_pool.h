// The thread pool. Every thread runs the same job, a series of parallel_for loops, each of which is a phase.
//
// A phase ends when its tasks are done, not when every thread has arrived: on a busy machine, a thread that has lost
// its core holds up no one, and skips ahead when it is back. A thread on a slow core does fewer tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace outrider {

class SystemThread;
class ThreadPool;

class alignas(128) Worker {
 public:
  // Runs body(task) once for each task, on some thread, and waits for all. Every worker must make the same calls.
  template <class Body>
  void parallel_for(int64_t tasks, Body&& body) {
    begin_phase(tasks);
    int64_t done = 0;
    for (int64_t task; (task = claim(tasks)) >= 0; ++done)
      if (!is_halted()) body(task);
    end_phase(done);
  }

  bool is_leader() const { return index_ == 0; }
  int num_threads() const;
  // Whether this worker is likely to get the task after the one that it is running.
  bool expects_next() const { return expects_next_; }

 private:
  friend class ThreadPool;
  void begin_phase(int64_t tasks);
  int64_t claim(int64_t tasks);
  void end_phase(int64_t done);
  bool is_halted() const;

  ThreadPool* pool_ = nullptr;
  int index_ = 0, drained_ = 0;
  bool expects_next_ = false;
  int64_t phase_start_ = 0, phase_end_ = 0;    // a job's tasks are numbered through all its phases
  alignas(128) std::atomic<int64_t> next_{0};  // in this worker's share, the tasks before it are claimed
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Runs job(worker) on the caller's thread, and on each other one that gets to it in time.
  // If the caller's stack is too small for the kernels, a new thread stands in for it.
  template <class Job>
  void run(Job job) {
    run(&job, [](void* closure, Worker& worker) { (*static_cast<Job*>(closure))(worker); });
  }

  // Keeps each thread to its list of logical processors. The first list is the caller's, which is left free.
  void bind(const std::vector<std::vector<int>>& cpus);

  // From now on tasks are dropped, so that a long step ends at once, and `run` throws.
  void halt() { halted_.store(true); }

 private:
  friend class Worker;
  using Call = void (*)(void*, Worker&);
  static constexpr int kClosed = 1 << 30;
  void run(void* closure, Call call);
  void lead(void* closure, Call call);
  void work(Worker& worker);
  void serve(Worker& worker);
  void wake();
  void stop();

  std::vector<Worker> workers_;
  std::vector<std::unique_ptr<SystemThread>> threads_;
  std::mutex caller_mutex_, sleep_mutex_;
  std::condition_variable sleepers_;
  void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> halted_{false}, stopping_{false};
  alignas(128) std::atomic<uint64_t> jobs_{0};
  alignas(128) std::atomic<int> helpers_{kClosed};  // the threads inside the job, plus kClosed once no more may join
  alignas(128) std::atomic<int64_t> done_{0};
};

inline int Worker::num_threads() const { return static_cast<int>(pool_->workers_.size()); }
inline bool Worker::is_halted() const { return pool_->halted_.load(std::memory_order_relaxed); }

}  // namespace outrider
