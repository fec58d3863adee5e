// The settings, and the clock that the host and the cards share.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

double setting(const char* name, double otherwise) { return getenv(name) ? atof(getenv(name)) : otherwise; }
const char* cards_setting() { return getenv("NULLCUDA_CARDS") ? getenv("NULLCUDA_CARDS") : "24,24"; }
std::vector<double> numbers(const char* text) {
  std::vector<double> found;
  std::stringstream list(text);
  for (std::string each; std::getline(list, each, ',');) found.push_back(atof(each.c_str()));
  return found;
}

// By default the clock is the process's CPU time plus its waits, which are skipped. So other programs do not disturb
// it.
const bool WALL = getenv("NULLCUDA_CLOCK") && !strcmp(getenv("NULLCUDA_CLOCK"), "wall");
std::atomic<double> skipped = 0;
double now() {
  timespec time;
  clock_gettime(WALL ? CLOCK_MONOTONIC : CLOCK_PROCESS_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec + skipped;
}

// The stand-in's own work on values is taken off the clock.
double thread_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}
thread_local double paused_at;
void pause_clock(bool pause) {
  WALL ? 0 : pause ? paused_at = thread_seconds() : skipped -= thread_seconds() - paused_at;
}
