// How a kernel tells the host of bad input without the host waiting for it.
#pragma once

#include "core/faults.h"

namespace tbe::cuda {

// Pinned host memory into which a kernel drops a fault, for a later call to find.
struct Mailbox {
  Fault fault;
  int is_full;
};

// Each address has its own, so that a fault is neither lost nor reported for another module.
Mailbox& mailbox_of(const void* owner);

Mailbox* on_device(Mailbox& mailbox);

// Empties the mailbox. Returns whether it held a fault.
bool take_fault(Mailbox& mailbox, Fault& fault);

// Empties the mailbox, and throws if it held a fault.
void raise_error_in(Mailbox& mailbox);

}  // namespace tbe::cuda
