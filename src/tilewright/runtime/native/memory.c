/* Memory for workspaces and packed arrays. Workspaces are kept between calls, so that a call faults no pages in. */

#include "native.h"

#include <sys/mman.h>

enum {
  HUGE_PAGE = 2 << 20,
  LARGEST_PAGE = 64 << 10,
  LARGE_WORKSPACE = 128 << 10,
  MAX_IDLE = 64,
};

static tw_region idle[MAX_IDLE];
static int idle_count;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static char *map(size_t bytes) {
  void *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return address == MAP_FAILED ? NULL : address;
}

/* The system uses huge pages only at aligned addresses. */
static char *map_huge(size_t bytes) {
  char *start = map(bytes + HUGE_PAGE);
  if (!start) return NULL;
  size_t lead = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
  if (lead) munmap(start, lead);
  munmap(start + lead + bytes, HUGE_PAGE - lead);
#ifdef MADV_HUGEPAGE
  madvise(start + lead, bytes, MADV_HUGEPAGE);
#endif
  return start + lead;
}

bool tw_map_region(tw_region *region, int64_t bytes, PyObject *kernel) {
  *region = (tw_region){NULL, 0};
  if (bytes == 0) return true;
  if (bytes < 0) {
    PyErr_Format(tw_error, "%U needs more working memory than can be addressed", kernel);
    return false;
  }
  bool huge = bytes >= HUGE_PAGE / 2;
  size_t length = huge ? round_up((size_t)bytes, bytes < HUGE_PAGE ? HUGE_PAGE : LARGEST_PAGE) : (size_t)bytes;
  char *address = huge ? map_huge(length) : map(length);
  if (!address) {
    PyErr_Format(tw_error, "cannot allocate the %lld bytes of working memory that %U needs", (long long)bytes, kernel);
    return false;
  }
  *region = (tw_region){address, length};
  return true;
}

void tw_unmap_region(tw_region *region) {
  if (region->address) munmap(region->address, region->bytes);
  *region = (tw_region){NULL, 0};
}

/* A packed panel on one huge page is spread evenly over the sets of a physically indexed cache. */
static int64_t workspace_size(int64_t bytes) {
  if (bytes < 0 || bytes > HUGE_PAGE) return bytes;
  return bytes > LARGE_WORKSPACE ? HUGE_PAGE : LARGE_WORKSPACE;
}

/* The workspace that was returned last is the likeliest to be in the caches still. */
bool tw_borrow_workspace(tw_region *region, int64_t bytes, PyObject *kernel) {
  if (bytes <= 0) return tw_map_region(region, bytes, kernel);
  if (idle_count) {
    *region = idle[--idle_count];
    if (region->bytes >= (size_t)bytes) return true;
    tw_unmap_region(region);
  }
  return tw_map_region(region, workspace_size(bytes), kernel);
}

void tw_return_workspace(tw_region *region) {
  if (region->address && idle_count < MAX_IDLE)
    idle[idle_count++] = *region;
  else
    tw_unmap_region(region);
}

void tw_drop_idle_workspaces(void) {
  while (idle_count) tw_unmap_region(&idle[--idle_count]);
}
