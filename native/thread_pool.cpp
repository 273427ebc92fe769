#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "cpu.h"
#include "system_thread.h"

namespace outrider {
namespace {

// The kernels keep their tiles on the stack. CMakeLists.txt bounds each frame, and tests/test_threads.py their sum.
constexpr size_t kJobStackBytes = 768 << 10;
constexpr int kSpinsBeforeYield = 1024;
// Long enough to bridge the gap between two steps.
constexpr std::chrono::microseconds kPatience{2000};

// Yielding matters when there are more threads than free cores: the awaited thread may need this one's.
void back_off(int& spins) {
  if (spins < kSpinsBeforeYield) {
    ++spins;
    cpu::relax();
  } else {
    this_thread::yield();
  }
}

}  // namespace

void Worker::begin_phase(int64_t tasks) {
  phase_start_ = phase_end_;
  phase_end_ += tasks;
  // A lone task is the leader's, so that a run of them stays in one core's cache.
  drained_ = tasks == 1 && !is_leader() ? num_threads() : 0;
}

// A worker goes through its own share in order, which keeps its reads in one stream, and then helps the others.
int64_t Worker::claim(int64_t tasks) {
  const int size = num_threads();
  for (; drained_ < size; ++drained_) {
    const int owner = (index_ + drained_) % size;
    const int64_t first = phase_start_ + (tasks * owner + size - 1) / size;
    const int64_t end = phase_start_ + (tasks * (owner + 1) + size - 1) / size;
    if (first == end) continue;
    std::atomic<int64_t>& next = pool_->workers_[owner].next_;
    for (int64_t seen = next.load(std::memory_order_relaxed); seen < end;) {
      const int64_t task = std::max(seen, first);
      expects_next_ = owner == index_ && task + 1 < end;
      if (next.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) return task - phase_start_;
    }
  }
  return -1;
}

void Worker::end_phase(int64_t done) {
  if (done) pool_->done_.fetch_add(done, std::memory_order_acq_rel);
  for (int spins = 0; pool_->done_.load(std::memory_order_acquire) < phase_end_;) back_off(spins);
}

ThreadPool::ThreadPool(int threads) {
  if (threads < 1) throw std::invalid_argument("a thread pool needs a thread");
  workers_ = std::vector<Worker>(threads);
  for (int i = 0; i < threads; ++i) {
    workers_[i].pool_ = this;
    workers_[i].index_ = i;
  }
  try {
    threads_.reserve(threads - 1);
    for (int i = 1; i < threads; ++i)
      threads_.push_back(std::make_unique<SystemThread>([this, i] { serve(workers_[i]); }));
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_.store(true);
  wake();
  threads_.clear();
}

void ThreadPool::bind(const std::vector<std::vector<int>>& cpus) {
  if (cpus.size() != workers_.size()) throw std::invalid_argument("each thread needs a list of processors");
  for (size_t i = 1; i < cpus.size(); ++i) threads_[i - 1]->bind(cpus[i]);
}

void ThreadPool::wake() {
  {
    std::lock_guard lock(sleep_mutex_);
    jobs_.fetch_add(1);
  }
  sleepers_.notify_all();
}

void ThreadPool::run(void* closure, Call call) {
  if (this_thread::free_stack_bytes() >= kJobStackBytes) lead(closure, call);
  else SystemThread stand_in([&] { lead(closure, call); });
  if (halted_.load()) throw std::runtime_error("the device has been halted");
}

void ThreadPool::lead(void* closure, Call call) {
  std::lock_guard lock(caller_mutex_);
  closure_ = closure;
  call_ = call;
  done_.store(0, std::memory_order_relaxed);
  for (Worker& worker : workers_) worker.next_.store(0, std::memory_order_relaxed);
  helpers_.store(0);
  wake();
  work(workers_[0]);
  helpers_.fetch_add(kClosed);
  for (int spins = 0; helpers_.load() != kClosed;) back_off(spins);
}

void ThreadPool::work(Worker& worker) {
  this_thread::prefer_fast_cores();
  cpu::FloatModeGuard guard;
  worker.phase_end_ = 0;
  call_(closure_, worker);
}

void ThreadPool::serve(Worker& worker) {
  for (uint64_t seen = 0;;) {
    const auto has_news = [&] { return jobs_.load() != seen; };
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (int spins = 0; !has_news() && std::chrono::steady_clock::now() < deadline;) back_off(spins);
    if (!has_news()) {
      std::unique_lock lock(sleep_mutex_);
      sleepers_.wait(lock, has_news);
    }
    seen = jobs_.load();
    if (stopping_.load()) return;
    int helpers = helpers_.load();
    while (helpers < kClosed && !helpers_.compare_exchange_weak(helpers, helpers + 1)) continue;
    if (helpers >= kClosed) continue;
    work(worker);
    helpers_.fetch_sub(1);
  }
}

}  // namespace outrider
