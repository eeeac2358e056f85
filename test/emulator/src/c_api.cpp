#include "emulator/emulator.h"

void tbe_emulator_set_seed(uint64_t seed) { tbe::emulator::set_seed(seed); }

int64_t tbe_emulator_pending_work() { return tbe::emulator::pending_work(); }

void tbe_emulator_observe_launches(void (*observer)(const tbe::emulator::Launch*)) {
  tbe::emulator::observe_launches(observer);
}

void tbe_emulator_start_counting(const void* begin, size_t bytes) {
  tbe::emulator::start_counting(begin, bytes);
}

void tbe_emulator_stop_counting(tbe::emulator::Counters* totals) {
  *totals = tbe::emulator::stop_counting();
}
