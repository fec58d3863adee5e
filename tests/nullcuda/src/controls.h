// What operators.cpp and the Python files ask of the machine.
#pragma once

#include "memory.h"

extern "C" {

void nullcuda_mute(int change) {
  muted += change;
  last_launched = change > 0 ? nullptr : last_launched;
  products *= change < 0;
}
void nullcuda_charge(double flops, double bytes) {
  if (products || !last_launched) return;
  LOCKED;
  Stream* stream = last_launched;
  stream->end = m.cards[stream->device].compute.book(
      stream->end, std::max(flops / m.cards[stream->device].flops, bytes / m.bandwidth));
  if (!stream->queue.empty()) stream->queue.back() = stream->end;
}
void nullcuda_pause(bool pause) { pause_clock(pause); }
void nullcuda_host_copy(char* to, size_t size) {
  pause_clock(true), clear(to, size), pause_clock(false);
  wait_until(now() + size / HOST_COPY);
}
double nullcuda_now() { return now(); }
size_t nullcuda_values() { return machine().values; }
size_t nullcuda_pinned() { return machine().pinned; }
void nullcuda_counts(int device, double* out) {
  LOCKED;
  Card& card = m.cards[device];
  double counts[] = {card.compute.seconds, card.uploaded, card.downloaded, m.waited, m.launches, m.frees};
  memcpy(out, counts, sizeof counts);
}

}  // extern "C"
