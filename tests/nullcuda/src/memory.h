// Device memory is address space that nothing touches, so a card of 96 GiB takes no RAM.
#pragma once

#include "machine.h"

constexpr int PAGEABLE = -2;
int owner(const void* address) {
  LOCKED;
  auto next = m.blocks.upper_bound((char*)address);
  if (next == m.blocks.begin()) return PAGEABLE;
  auto& [start, block] = *std::prev(next);
  return address < start + block.size ? block.device : PAGEABLE;
}

char* reserve(size_t size, int device) {
  constexpr size_t ALIGN = 2 << 20;
  char* raw =
      (char*)mmap(nullptr, size + ALIGN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* start = (char*)((uintptr_t(raw) + ALIGN - 1) & ~(ALIGN - 1));
  if (start != raw) munmap(raw, start - raw);
  madvise(start, size, MADV_NOHUGEPAGE);
  LOCKED;
  m.blocks[start] = {size, device};
  return start;
}

Block release(void* address) {
  LOCKED;
  Block block = m.blocks.at((char*)address);
  m.blocks.erase((char*)address);
  pause_clock(true), munmap(address, block.size), pause_clock(false);
  return block;
}

// What is too large to carry values becomes zeros, without taking memory.
void clear(char* start, size_t size) {
  char *first = (char*)((uintptr_t(start) + PAGE - 1) & ~(PAGE - 1)),
       *last = (char*)(uintptr_t(start + size) & ~(PAGE - 1));
  if (size <= 1 << 16) return void(memset(start, 0, size));
  if (std::any_of(start, first, [](char x) { return x; })) memset(start, 0, first - start);
  if (std::any_of(last, start + size, [](char x) { return x; })) memset(last, 0, start + size - last);
  madvise(first, last - first, MADV_DONTNEED);
}
