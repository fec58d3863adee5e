// The modelled cards. A kernel does nothing but take time on its card, and the host waits for it as for a real one.
#pragma once

#include <numeric>

#include "clock.h"

constexpr double GiB = 1 << 30;
constexpr size_t QUEUE = 1024;  // jobs that a stream takes before the host blocks
constexpr size_t PAGE = 4096;
constexpr double PIN_S = 0.35;      // to pin a GiB
constexpr double HOST_COPY = 16e9;  // bytes a second, within the RAM

double latest_launch = 0;

// Does one job at a time. A job takes the first gap that holds it, so streams do not hold each other up.
struct Engine {
  std::map<double, double> busy;  // start, end
  double seconds = 0;
  double book(double ready, double length) {
    while (!busy.empty() && busy.begin()->second < latest_launch) busy.erase(busy.begin());
    auto next = busy.upper_bound(ready);
    if (next != busy.begin()) ready = std::max(ready, std::prev(next)->second);
    for (; next != busy.end() && next->first < ready + length; ++next) ready = next->second;
    if (next != busy.begin() && std::prev(next)->second == ready)
      std::prev(next)->second += length;
    else
      busy[ready] = ready + length;
    seconds += length;
    return ready + length;
  }
};
struct Stream {
  int device;
  double end = 0;
  std::deque<double> queue;
};
struct Event {
  double time = 0;
};
struct Card {
  size_t total;
  double flops;
  size_t used = 0;
  Engine compute, up, down;
  std::vector<Stream*> streams;
  double uploaded = 0, downloaded = 0;
};
struct Block {
  size_t size;
  int device;
};  // device -1 is pinned host memory
struct Blas {
  cudaStream_t stream = nullptr;
  int math = 0, pointers = 0;
};
struct Layout {
  int type;
  uint64_t rows, columns;
  int batches = 1;
};

struct Machine {
  std::recursive_mutex lock;
  std::vector<Card> cards;
  std::map<char*, Block> blocks;
  double link = setting("NULLCUDA_LINK", 24) * 1e9;
  double bandwidth = setting("NULLCUDA_BANDWIDTH", 800) * 1e9, launch = setting("NULLCUDA_LAUNCH_US", 3) * 1e-6;
  size_t values = setting("NULLCUDA_VALUES", 1 << 20), pinned = 0;
  double waited = 0, launches = 0, frees = 0;
  Machine() {
    auto sizes = numbers(cards_setting());
    auto rates = numbers(getenv("NULLCUDA_TFLOPS") ? getenv("NULLCUDA_TFLOPS") : "150");
    rates.resize(sizes.size(), rates.back());
    std::vector<double> shown(sizes.size());
    std::iota(shown.begin(), shown.end(), 0);
    if (const char* visible = getenv("CUDA_VISIBLE_DEVICES")) shown = numbers(visible);
    for (double index : shown) {
      if (index < 0 || index >= sizes.size()) continue;
      cards.push_back(
          {size_t(sizes[index] * GiB), rates[index] * 1e12, size_t(setting("NULLCUDA_CONTEXT", 0.5) * GiB)});
      cards.back().streams.push_back(new Stream{int(cards.size()) - 1});
    }
  }
};
Machine& machine() {
  static auto* the = new Machine;
  return *the;
}
#define LOCKED         \
  auto& m = machine(); \
  std::unique_lock held(m.lock)

thread_local int current = 0, muted = 0, products = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local Stream* last_launched = nullptr;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} configuration;

cudaError_t fail(cudaError_t error) { return last_error = error; }
Stream* stream_of(const void* handle) {
  return uintptr_t(handle) > 2 ? (Stream*)handle : machine().cards[current].streams[0];
}

void wait_until(double moment) {
  double start = now();
  if (moment <= start) return;
  if (WALL && moment - start > 2e-4) std::this_thread::sleep_for(std::chrono::duration<double>(moment - start - 1e-4));
  while (WALL && now() < moment) {
  }
  LOCKED;
  if (!WALL) skipped += std::max(moment - now(), 0.0);
  m.waited += moment - start;
}

// Returns when the job will end. A full queue holds the host up, as a driver's does.
double submit(Stream* stream, Engine& engine, double seconds, Engine* also = nullptr) {
  double start = now(), room = 0, end;
  {
    LOCKED;
    latest_launch = start;
    while (!stream->queue.empty() && stream->queue.front() < start) stream->queue.pop_front();
    if (stream->queue.size() >= QUEUE) room = stream->queue[stream->queue.size() - QUEUE + 15];
    double ready = std::max({stream->end, start + m.launch, room});
    end = engine.book(ready, seconds);
    if (also) end = also->book(end - seconds, seconds);
    stream->queue.push_back(stream->end = end);
  }
  if (room) wait_until(room);
  if (!WALL) skipped += machine().launch;
  while (WALL && now() < start + machine().launch) {
  }
  return end;
}

cudaError_t launch(const void* handle, double seconds = 2e-6) {
  Stream* stream = last_launched = stream_of(handle);
  machine().launches++;
  submit(stream, machine().cards[stream->device].compute, seconds);
  return cudaSuccess;
}

int product(const void* stream, int type, double m, double n, double k, double batches) {
  bool wide = type == 0 || type == 1, narrow = type == 3 || type >= 28;  // 32 or 64 bits; 8 bits
  double bytes = (m * k + k * n + m * n) * batches * (wide ? 4 : narrow ? 1 : 2);
  double rate = machine().cards[stream_of(stream)->device].flops * (wide ? 1. / 3 : narrow ? 2 : 1);
  products++;
  return launch(stream, 2e-6 + std::max(2 * m * n * k * batches / rate, bytes / machine().bandwidth));
}

double device_end(int device) {
  LOCKED;
  double end = 0;
  for (Stream* stream : m.cards[device].streams) end = std::max(end, stream->end);
  return end;
}
