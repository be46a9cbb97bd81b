// The floor for one-sided latency. Two processes spin on a word, as ib_write_lat does, so something else must write it:
// a thread of the receiver's that sleeps on a futex, and has a scheduler slice of 100 us (Linux 6.12 and later).
// Prints the median and the 99th percentile of half a round trip, in microseconds.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 5000, LINE = 16 };  // Words in a cache line
static volatile uint32_t word, *own_futex, *peer_futex;
static double took[ROUNDS];

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int by_value(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static void shorten_slice(void) {
  // struct sched_attr, which older C libraries lack.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } attributes = {.size = sizeof attributes, .runtime = 100000};
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void *receive(void *unused) {
  shorten_slice();
  for (uint32_t seen = 0; seen < ROUNDS; word = seen = *own_futex)
    while (*own_futex == seen) syscall(SYS_futex, own_futex, FUTEX_WAIT, seen, NULL, NULL, 0);
  return unused;
}

static void write_to_peer(uint32_t value) {
  *peer_futex = value;
  syscall(SYS_futex, peer_futex, FUTEX_WAKE, 1, NULL, NULL, 0);
}

int main(void) {
  uint32_t *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return perror("mmap"), 1;
  pid_t child = fork();
  if (child < 0) return perror("fork"), 1;
  if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(60);
  own_futex = shared + (child ? 0 : LINE);
  peer_futex = shared + (child ? LINE : 0);
  pthread_t thread;
  if (pthread_create(&thread, NULL, receive, NULL)) return fputs("no thread\n", stderr), 1;
  usleep(20000);  // Both threads are asleep before the first round.
  for (uint32_t round = 1; round <= ROUNDS; round++) {
    double start = now();
    if (child) write_to_peer(round);
    while (word != round) {}
    if (!child) write_to_peer(round);
    took[round - 1] = (now() - start) / 2;
  }
  if (!child) return 0;
  qsort(took, ROUNDS, sizeof *took, by_value);
  printf("%.2f us median, %.2f us p99\n", took[ROUNDS / 2], took[ROUNDS * 99 / 100]);
  return wait(NULL) < 0;
}
