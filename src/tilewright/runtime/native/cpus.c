/* Counts the processors that this process can keep busy: those it may run on, within its control groups' quotas. */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "pool.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PATH_BYTES = 4096 };

static FILE *open_in(const char *folder, const char *name) {
  char path[2 * PATH_BYTES];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Leaves alone the numbers that the file does not start with. */
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
  FILE *file = open_in(folder, name);
  if (!file) return;
  if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *second = 0;
  fclose(file);
}

/* A group's own quota in processors, rounded up. No quota is written "max" in version 2, and -1 in version 1. */
static int quota_of(const char *group) {
  long long quota = 0, period = 0;
  read_numbers(group, "cpu.max", &quota, &period);
  read_numbers(group, "cpu.cfs_quota_us", &quota, NULL);
  read_numbers(group, "cpu.cfs_period_us", &period, NULL);
  return quota > 0 && period > 0 && quota / period < INT_MAX ? (int)((quota - 1) / period + 1) : INT_MAX;
}

static bool lists_cpu(const char *words) {
  for (const char *word = words; (word = strstr(word, "cpu")); word++)
    if ((word == words || word[-1] == ',') && (word[3] == ',' || !word[3])) return true;
  return false;
}

/* Finds this process's group in the unified hierarchy, or else in the one with the cpu controller. */
static bool find_group(const char *root, bool is_unified, char group[PATH_BYTES]) {
  FILE *file = open_in(root, "proc/self/cgroup");
  if (!file) return false;
  char line[PATH_BYTES], controllers[PATH_BYTES];
  bool found = false;
  while (!found && fgets(line, sizeof line, file))
    found = is_unified ? sscanf(line, "0::%[^\n]", group) == 1
                       : sscanf(line, "%*d:%[^:]:%[^\n]", controllers, group) == 2 && lists_cpu(controllers);
  fclose(file);
  return found;
}

/* The table of mounts writes spaces and backslashes as three octal digits after a backslash. */
static void unescape(char *text) {
  char *to = text;
  for (const char *from = text; *from; from++) {
    unsigned code = (unsigned char)*from;
    if (*from == '\\' && strspn(from + 1, "01234567") >= 3 && sscanf(from + 1, "%3o", &code) == 1) from += 3;
    *to++ = (char)code;
  }
  *to = 0;
}

/* The least quota from this process's group up to the top of what one line of the table of mounts shows. */
static int quota_under(const char *root, const char *mount) {
  char top[PATH_BYTES], point[PATH_BYTES], type[16], options[256], group[PATH_BYTES], folder[2 * PATH_BYTES];
  const char *rest = strstr(mount, " - ");
  if (!rest || sscanf(rest, " - %15s %*s %255s", type, options) != 2) return INT_MAX;
  bool is_unified = !strcmp(type, "cgroup2");
  if (!is_unified && (strcmp(type, "cgroup") || !lists_cpu(options))) return INT_MAX;
  if (sscanf(mount, "%*s %*s %*s %4095s %4095s", top, point) != 2 || !find_group(root, is_unified, group)) return INT_MAX;
  unescape(top);
  unescape(point);
  size_t hidden = strcmp(top, "/") ? strlen(top) : 0;
  if (strncmp(group, top, hidden) || (group[hidden] && group[hidden] != '/') || !strncmp(group + hidden, "/..", 3))
    return INT_MAX;
  if (snprintf(folder, sizeof folder, "%s%s%s", root, point, group + hidden) >= (int)sizeof folder) return INT_MAX;
  int least = INT_MAX;
  for (char *below = folder + strlen(root) + strlen(point), *end = strchr(below, 0); end; end = strrchr(below, '/')) {
    *end = 0;
    int own = quota_of(folder);
    if (own < least) least = own;
  }
  return least;
}

int tw_cpu_quota(const char *root) {
  FILE *mounts = open_in(root, "proc/self/mountinfo");
  if (!mounts) return INT_MAX;
  int least = INT_MAX;
  char *line = NULL;
  for (size_t room = 0; getline(&line, &room, mounts) > 0;) {
    int own = quota_under(root, line);
    if (own < least) least = own;
  }
  free(line);
  fclose(mounts);
  return least;
}

int tw_usable_cpus(void) {
  int count = (int)sysconf(_SC_NPROCESSORS_ONLN), quota = tw_cpu_quota("");
#ifdef __linux__
  cpu_set_t allowed[8];
  if (!sched_getaffinity(0, sizeof allowed, allowed)) count = CPU_COUNT_S(sizeof allowed, allowed);
#endif
  return count < 1 ? 1 : count < quota ? count : quota;
}
