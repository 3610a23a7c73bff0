// Keeps threads on their cores; see placement.c.
#pragma once

#include "abi.h"

// Consecutive workers that share a NUMA node and a kind of core; see topology.py.
STRUCT(Domain,
    int32_t node, workers, speed, mask_bytes;
    const uint8_t *mask;  // A bit for each of its CPUs. Without any bytes, threads run anywhere.
);

// Keeps the calling thread within the domain from now on.
void pin_thread(const Domain *domain);

// Moves the calling thread into the domain, but leaves its affinity as it was.
void move_thread(const Domain *domain);
