// The most that a packet socket or an AF_XDP socket carries with no protocol work: the same frames
// as softrnic's, sent again and again, and only counted.
//   frame_ceiling raw|xdp send|receive INTERFACE FRAME_BYTES     the receiver prints frames a second
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <linux/bpf.h>
#include <linux/if_packet.h>
#include <linux/if_xdp.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 64, CHUNK = 4096, RING = 2048, USE_SG = 1 << 4, CONTINUED = 1, HAS_FRAGS = 1 << 5 };
static unsigned char frame[2 * CHUNK] = {2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 8, 0, 0x45};
static unsigned length, interface;
static int fd;

static long must(long result, const char *what) {
  if (result < 0) perror(what), exit(1);
  return result;
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static void open_raw(int is_sender) {
  int size = 4 << 20;
  struct sockaddr_ll address = {AF_PACKET, is_sender ? 0 : htons(ETH_P_ALL), interface};
  fd = must(socket(AF_PACKET, SOCK_RAW, 0), "socket");
  must(setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof size), "buffer");
  must(bind(fd, (void *)&address, sizeof address), "bind");
}

static int step_raw(int is_sender) {
  static unsigned char rooms[BATCH][sizeof frame];
  struct iovec pieces[BATCH];
  struct mmsghdr headers[BATCH];
  for (int i = 0; i < BATCH; i++) {
    pieces[i] = (struct iovec){is_sender ? frame : rooms[i], length};
    headers[i] = (struct mmsghdr){{.msg_iov = &pieces[i], .msg_iovlen = 1}};
  }
  int count = is_sender ? sendmmsg(fd, headers, BATCH, 0) : recvmmsg(fd, headers, BATCH, MSG_DONTWAIT, 0);
  return count < 0 ? 0 : count;
}

static struct ring {
  _Atomic unsigned *producer, *consumer;
  void *entries;
} fill, completed, received, transmit;

static struct ring map_ring(struct xdp_ring_offset at, off_t which, size_t entry) {
  char *start = mmap(0, at.desc + RING * entry, PROT_READ | PROT_WRITE, MAP_SHARED, fd, which);
  return (struct ring){(void *)(start + at.producer), (void *)(start + at.consumer), start + at.desc};
}

static int bpf(int command, union bpf_attr attributes) {
  return must(syscall(SYS_bpf, command, &attributes, sizeof attributes), "bpf");
}

// Everything on queue 0 goes to the socket.
static void redirect(void) {
  static union bpf_attr create, update, load, link;
  create.map_type = BPF_MAP_TYPE_XSKMAP, create.key_size = create.value_size = 4, create.max_entries = 1;
  int key = 0, map = bpf(BPF_MAP_CREATE, create);
  struct bpf_insn code[] = {
      {BPF_LD | BPF_DW | BPF_IMM, 1, BPF_PSEUDO_MAP_FD, 0, map}, {0},
      {BPF_ALU64 | BPF_MOV | BPF_K, 2, 0, 0, 0}, {BPF_ALU64 | BPF_MOV | BPF_K, 3, 0, 0, XDP_PASS},
      {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_redirect_map}, {BPF_JMP | BPF_EXIT}};
  update.map_fd = map, update.key = (size_t)&key, update.value = (size_t)&fd;
  bpf(BPF_MAP_UPDATE_ELEM, update);
  load.prog_type = BPF_PROG_TYPE_XDP, load.insn_cnt = 6, load.insns = (size_t)code;
  load.license = (size_t) "MIT", load.prog_flags = HAS_FRAGS, load.expected_attach_type = BPF_XDP;
  link.link_create.prog_fd = bpf(BPF_PROG_LOAD, load);
  link.link_create.target_ifindex = interface, link.link_create.attach_type = BPF_XDP;
  bpf(BPF_LINK_CREATE, link);
}

static void open_xdp(int is_sender) {
  char *memory = mmap(0, RING * CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  static struct xdp_umem_reg region;
  region.addr = (size_t)memory, region.len = RING * CHUNK, region.chunk_size = CHUNK;
  fd = must(socket(AF_XDP, SOCK_RAW, 0), "socket");
  must(setsockopt(fd, SOL_XDP, XDP_UMEM_REG, &region, sizeof region), "region");
  int size = RING, rings[] = {XDP_UMEM_FILL_RING, XDP_UMEM_COMPLETION_RING, XDP_RX_RING, XDP_TX_RING};
  for (int i = 0; i < 4; i++) must(setsockopt(fd, SOL_XDP, rings[i], &size, sizeof size), "ring");
  struct xdp_mmap_offsets at;
  socklen_t at_size = sizeof at;
  must(getsockopt(fd, SOL_XDP, XDP_MMAP_OFFSETS, &at, &at_size), "offsets");
  fill = map_ring(at.fr, XDP_UMEM_PGOFF_FILL_RING, 8);
  completed = map_ring(at.cr, XDP_UMEM_PGOFF_COMPLETION_RING, 8);
  received = map_ring(at.rx, XDP_PGOFF_RX_RING, 16);
  transmit = map_ring(at.tx, XDP_PGOFF_TX_RING, 16);
  memcpy(memory, frame, sizeof frame);
  struct sockaddr_xdp address = {AF_XDP, USE_SG, interface};
  // The kernel frees the queue a moment after its last user has gone.
  for (int tries = 0; bind(fd, (void *)&address, sizeof address); usleep(10000)) must(100 - ++tries, "bind");
  if (is_sender) return;
  for (int i = 0; i < RING; i++) ((__u64 *)fill.entries)[i] = i * CHUNK;
  *fill.producer = RING;
  redirect();
}

static int step_xdp(int is_sender) {
  int frames = 0;
  if (is_sender) {
    struct xdp_desc *entries = transmit.entries;
    unsigned next = *transmit.producer;
    for (; frames < BATCH; frames++) {
      if (length > CHUNK) entries[next++ % RING] = (struct xdp_desc){0, CHUNK, CONTINUED};
      entries[next++ % RING] = (struct xdp_desc){length > CHUNK ? CHUNK : 0, length % CHUNK, 0};
    }
    for (*transmit.producer = next; *transmit.consumer != next; *completed.consumer = *completed.producer)
      sendto(fd, 0, 0, MSG_DONTWAIT, 0, 0);
    return frames;
  }
  unsigned next = *received.consumer, end = *received.producer, refill = *fill.producer;
  for (; next != end; next++) {
    struct xdp_desc entry = ((struct xdp_desc *)received.entries)[next % RING];
    ((__u64 *)fill.entries)[refill++ % RING] = entry.addr & -CHUNK;
    frames += !(entry.options & CONTINUED);
  }
  if (frames || refill != *fill.producer) *received.consumer = next, *fill.producer = refill;
  return frames;
}

int main(int count, char **arguments) {
  if (count != 5) return fputs("usage: frame_ceiling raw|xdp send|receive INTERFACE FRAME_BYTES\n", stderr), 2;
  int is_raw = !strcmp(arguments[1], "raw"), is_sender = !strcmp(arguments[2], "send");
  interface = if_nametoindex(arguments[3]), length = atoi(arguments[4]);
  (is_raw ? open_raw : open_xdp)(is_sender);
  fputs("ready now\n", stderr);
  // The receiver counts for one second from its hundredth frame. The sender outlasts that.
  long frames = 0;
  while (!is_sender && frames < 100) frames += (is_raw ? step_raw : step_xdp)(0);
  frames = 0;
  for (double end = now() + (is_sender ? 1.3 : 1); now() < end;) frames += (is_raw ? step_raw : step_xdp)(is_sender);
  if (!is_sender) printf("%ld\n", frames);
}
