/* Checking and counting every access. Kernels are compiled as for ThreadSanitizer, whose calls end up here.

   Each element remembers its last store and two loads since. A clock ticks at each barrier, so that a race is found
   whichever thread happens to run first. */

#include <stdlib.h>
#include <string.h>
#include "simulator.h"

enum { SECTOR = 32, BANKS = 32, SITES = 1 << 14, MAX_REQUESTS = 1 << 14 };

struct stamp { uint32_t time; uint16_t thread, is_copying; };
struct cell { struct stamp store, loads[2]; };

/* The n-th access of each lane by one instruction is one request of the warp. */
struct site { void *code; unsigned bytes, is_shared, used, room, counts[WARP]; uintptr_t (*requests)[WARP]; };

_Alignas(128) char tw_shared[MAX_SHARED];

static const struct region *regions;
static struct region shared;
static struct cell **cells, *shared_cells;
static size_t region_count;
static uint32_t now, block_start, last_barrier, last_warp_barrier[MAX_THREADS / WARP];
static struct site *sites, *active[SITES];
static unsigned active_count;

static void *checked(void *memory) {
  if (!memory) fail("there is no memory to check the accesses");
  return memory;
}

void open_memory(const struct region *given, size_t count, size_t shared_bytes) {
  if (shared_bytes > MAX_SHARED) fail("no GPU has %zu bytes of shared memory", shared_bytes);
  regions = given, shared = (struct region){tw_shared, shared_bytes, 1}, now = 0;
  cells = checked(calloc(count + 1, sizeof *cells)), region_count = count;
  shared_cells = checked(calloc(shared_bytes + 1, sizeof *shared_cells));
  sites = checked(calloc(SITES, sizeof *sites));
}

void close_memory(void) {
  while (region_count) free(cells[--region_count]);
  while (active_count) free(active[--active_count]->requests);
  free(cells), free(shared_cells), free(sites);
  cells = NULL, shared_cells = NULL, sites = NULL;
}

void start_block(void) {
  block_start = last_barrier = ++now;
  memset(tw_shared, 0xff, shared.bytes);
}

void order_accesses(int warp) { *(warp < 0 ? &last_barrier : &last_warp_barrier[warp]) = ++now; }

static int is_before(struct stamp old, int thread, int is_shared) {
  if (old.time < block_start) return !old.time || is_shared;
  int is_neighbour = old.thread / WARP == thread / WARP;
  return old.thread == thread || old.time < last_barrier || (is_neighbour && old.time < last_warp_barrier[thread / WARP]);
}

static void touch(struct cell *cell, int thread, enum kind kind, int is_shared) {
  const char *space = is_shared ? "shared" : "global", *verb = kind == READ ? "read" : "written";
  struct stamp own = {now, thread, kind == START_COPY};
  if (kind != FINISH_COPY) {
    if (cell->store.is_copying && cell->store.time >= block_start)
      fail("missing wait: shared memory is %s while a copy to it may be under way", verb);
    if (!is_before(cell->store, thread, is_shared))
      fail("race: %s memory is %s with no barrier since another thread wrote it", space, verb);
  }
  int first = is_before(cell->loads[0], thread, is_shared), second = is_before(cell->loads[1], thread, is_shared);
  if (kind != READ) {
    if (!first || !second) fail("race: %s memory is written with no barrier since another thread read it", space);
    *cell = (struct cell){own};
  } else if (first) {
    cell->loads[0] = own;
  } else if (second || cell->loads[0].thread / WARP == cell->loads[1].thread / WARP) {
    cell->loads[1] = own;
  }
}

static void note_request(int lane, uintptr_t address, size_t bytes, int is_shared, void *code) {
  size_t slot = (uintptr_t)code * 0x9e3779b97f4a7c15u >> 50;
  while (sites[slot].code && sites[slot].code != code) slot = (slot + 1) % SITES;
  struct site *site = &sites[slot];
  if (!site->code) active[active_count++] = site, *site = (struct site){code, bytes, is_shared};
  unsigned n = site->counts[lane]++;
  if (n == site->room) site->requests = checked(realloc(site->requests, (site->room = 2 * n + 4) * sizeof *site->requests));
  if (n == site->used) memset(site->requests[site->used++], 0, sizeof *site->requests);
  site->requests[n][lane] = address;
  if (n == MAX_REQUESTS || active_count == SITES / 2) count_requests();
}

/* Fills `found` with the different values of `address / unit` among some lanes, and returns their number. */
static unsigned distinct(const uintptr_t *addresses, unsigned lanes, unsigned unit, uintptr_t *found) {
  unsigned count = 0;
  for (unsigned lane = 0, n; lane < lanes; lane++) {
    for (n = count; n && found[n - 1] != addresses[lane] / unit;) n--;
    if (addresses[lane] && !n) found[count++] = addresses[lane] / unit;
  }
  return count;
}

static void count_request(const struct site *site, const uintptr_t *addresses) {
  uintptr_t found[WARP];
  if (!site->is_shared) {
    counts->sectors += distinct(addresses, WARP, SECTOR, found);
    counts->least_sectors += (distinct(addresses, WARP, 1, found) * site->bytes + SECTOR - 1) / SECTOR;
    return;
  }
  /* Wider accesses are served a half or a quarter of the warp at a time. */
  unsigned unit = site->bytes < 4 ? 4 : site->bytes, lanes = WARP * 4 / unit;
  counts->shared_requests++;
  for (unsigned first = 0; first < WARP; first += lanes) {
    unsigned loads[BANKS] = {0}, most = 1;
    for (unsigned n = distinct(addresses + first, lanes, unit, found); n--;)
      if (++loads[found[n] % lanes] > most) most++;
    counts->bank_conflicts += most - 1;
  }
}

void count_requests(void) {
  while (active_count) {
    struct site *site = active[--active_count];
    for (unsigned n = 0; n < site->used; n++) count_request(site, site->requests[n]);
    free(site->requests);
    site->code = NULL;
  }
}

static int holds(const struct region *region, const char *address, size_t bytes) {
  return (size_t)(address - region->start) < region->bytes && address + bytes <= region->start + region->bytes;
}

void check_access(int thread, const void *address, size_t bytes, enum kind kind, enum space space, void *site) {
  if ((uintptr_t)address % bytes) fail("misaligned access of %zu bytes", bytes);
  if (space == ANY && is_on_stack(address)) return;
  int is_shared = holds(&shared, address, bytes);
  size_t n = 0;
  while (!is_shared && n < region_count && !holds(&regions[n], address, bytes)) n++;
  if (is_shared ? space == GLOBAL : n == region_count || space == SHARED)
    fail("out of bounds: %zu bytes are %s outside all arrays", bytes, kind == READ ? "read" : "written");
  const struct region *region = is_shared ? &shared : &regions[n];
  if (!is_shared && !cells[n]) cells[n] = checked(calloc(region->bytes / region->element + 1, sizeof **cells));
  struct cell *first = (is_shared ? shared_cells : cells[n]) + ((const char *)address - region->start) / region->element;
  for (size_t done = 0; done < bytes; done += region->element) touch(first++, thread, kind, is_shared);
  if (!is_shared) *(kind == READ ? &counts->loaded_bytes : &counts->stored_bytes) += bytes;
  if (site) note_request(thread % WARP, (uintptr_t)address, bytes, is_shared, site);
}

#pragma GCC visibility push(hidden)

#define HOOK(name, bytes, kind) \
  void __tsan_##name(void *address) { check_access(running - threads, address, bytes, kind, ANY, __builtin_return_address(0)); }
#define HOOKS(bytes) \
  HOOK(read##bytes, bytes, READ) HOOK(write##bytes, bytes, WRITE) \
  HOOK(unaligned_read##bytes, bytes, READ) HOOK(unaligned_write##bytes, bytes, WRITE)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

/* Only a thread's own structures are moved as a whole. */
void __tsan_read_range(void *address, size_t bytes) {}
void __tsan_write_range(void *address, size_t bytes) {}
void *__tsan_memcpy(void *to, const void *from, size_t bytes) { return memcpy(to, from, bytes); }
void *__tsan_memset(void *to, int value, size_t bytes) { return memset(to, value, bytes); }
void __tsan_init(void) {}
void __tsan_func_entry(void *caller) {}
void __tsan_func_exit(void) {}

#pragma GCC visibility pop
