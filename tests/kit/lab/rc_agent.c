// One RC queue pair and one region on the first RDMA device, driven by lines on standard input.
//
// It starts by printing "QPN PSN ADDRESS RKEY". Each command is answered by one line:
//   connect IP QPN PSN MTU                              ok
//   load FILE | save FILE                               ok    (the whole region)
//   recv OFFSET LENGTH                                  ok
//   post OPCODE OFFSET LENGTH ADDRESS RKEY A B          ok    (A: immediate, addend or compare; B: swap)
//   bind OFFSET LENGTH                                  RKEY  (of a new type 2 window)
//   poll                                                STATUS LENGTH IMMEDIATE_OR_INVALIDATED_KEY
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REGION_BYTES = 1 << 20, FIRST_PSN = 0xffffc0, RD_ATOMIC = 16 };
static const int EVERYTHING =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

static char region[REGION_BYTES] __attribute__((aligned(4096)));
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_qp *qp;

static void require(int condition, const char *what) {
  if (!condition) {
    perror(what);
    exit(1);
  }
}

static void open_device(void) {
  struct ibv_device **devices = ibv_get_device_list(NULL);
  require(devices && devices[0], "find a device");
  struct ibv_context *context = ibv_open_device(devices[0]);
  require(context != NULL, "open the device");
  struct ibv_pd *pd = ibv_alloc_pd(context);
  require(pd != NULL, "allocate a domain");
  mr = ibv_reg_mr(pd, region, sizeof region, EVERYTHING | IBV_ACCESS_MW_BIND);
  cq = ibv_create_cq(context, 256, NULL, NULL, 0);
  require(mr && cq, "register memory and create a CQ");
  struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {64, 64, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  qp = ibv_create_qp(pd, &init);
  require(qp != NULL, "create a QP");
}

// The lab's GID 1 is IPv4, and its GID 2 is IPv6.
static struct ibv_global_route route_to(const char *ip) {
  int is_ipv6 = strchr(ip, ':') != NULL;
  char text[80];
  snprintf(text, sizeof text, "%s%s", is_ipv6 ? "" : "::ffff:", ip);
  struct ibv_global_route route = {.sgid_index = is_ipv6 ? 2 : 1, .hop_limit = 64};
  require(inet_pton(AF_INET6, text, route.dgid.raw) == 1, "read the address");
  return route;
}

static void connect_to(const char *ip, uint32_t qpn, uint32_t psn, uint32_t mtu) {
  struct ibv_qp_attr attr = {
      .port_num = 1, .qp_access_flags = EVERYTHING,
      .ah_attr = {.is_global = 1, .grh = route_to(ip), .port_num = 1},
      .path_mtu = (enum ibv_mtu)(__builtin_ctz(mtu) - 7), .dest_qp_num = qpn, .rq_psn = psn,
      .max_dest_rd_atomic = RD_ATOMIC, .min_rnr_timer = 12,
      .sq_psn = FIRST_PSN, .max_rd_atomic = RD_ATOMIC, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
  const int masks[] = {
      [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
      [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
      [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY};
  for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
    require(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]), "modify the QP");
}

static void load(const char *name) {
  FILE *file = fopen(name, "rb");
  require(file && fread(region, sizeof region, 1, file) == 1 && !fclose(file), name);
}

static void save(const char *name) {
  FILE *file = fopen(name, "wb");
  require(file && fwrite(region, sizeof region, 1, file) == 1 && !fclose(file), name);
}

static struct ibv_sge sge_at(uint32_t offset, uint32_t length) {
  return (struct ibv_sge){(uintptr_t)region + offset, length, mr->lkey};
}

static void post_recv(struct ibv_sge sge) {
  struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1}, *bad;
  require(!ibv_post_recv(qp, &request, &bad), "post a receive");
}

static void post_send(enum ibv_wr_opcode opcode, struct ibv_sge sge, uint64_t address, uint32_t rkey, uint64_t a, uint64_t b) {
  struct ibv_send_wr request = {.sg_list = &sge, .num_sge = sge.length > 0, .opcode = opcode, .imm_data = htonl(a)}, *bad;
  if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    request.wr.atomic = (__typeof__(request.wr.atomic)){address, a, b, rkey};
  } else if (opcode == IBV_WR_SEND_WITH_INV) {
    request.invalidate_rkey = rkey;
  } else {
    request.wr.rdma = (__typeof__(request.wr.rdma)){address, rkey};
  }
  require(!ibv_post_send(qp, &request, &bad), "post a send");
}

static uint32_t bind_window(struct ibv_sge range) {
  struct ibv_mw *window = ibv_alloc_mw(mr->pd, IBV_MW_TYPE_2);
  require(window != NULL, "allocate a window");
  struct ibv_send_wr request = {
      .opcode = IBV_WR_BIND_MW,
      .bind_mw = {window, ibv_inc_rkey(window->rkey), {mr, range.addr, range.length, IBV_ACCESS_REMOTE_WRITE}}}, *bad;
  require(!ibv_post_send(qp, &request, &bad), "post a bind");
  return request.bind_mw.rkey;
}

static void print_completion(void) {
  struct ibv_wc done;
  while (ibv_poll_cq(cq, 1, &done) < 1) usleep(200);
  // rxe passes on the kernel's flag for this, which in libibverbs is the one for a good IP checksum.
  uint32_t invalidated = done.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK) ? done.invalidated_rkey : 0;
  printf("%d %u %u\n", (int)done.status, done.byte_len, done.wc_flags & IBV_WC_WITH_IMM ? ntohl(done.imm_data) : invalidated);
}

static void obey(const char *line) {
  char text[64];
  uint32_t n[4];
  uint64_t address, a, b;
  if (sscanf(line, "connect %63s %u %u %u", text, &n[0], &n[1], &n[2]) == 4) {
    connect_to(text, n[0], n[1], n[2]);
  } else if (sscanf(line, "load %63s", text) == 1) {
    load(text);
  } else if (sscanf(line, "save %63s", text) == 1) {
    save(text);
  } else if (sscanf(line, "recv %u %u", &n[0], &n[1]) == 2) {
    post_recv(sge_at(n[0], n[1]));
  } else if (sscanf(line, "bind %u %u", &n[0], &n[1]) == 2) {
    printf("%u\n", bind_window(sge_at(n[0], n[1])));
    return;
  } else {
    require(sscanf(line, "post %u %u %u %" SCNu64 " %u %" SCNu64 " %" SCNu64, &n[0], &n[1], &n[2], &address, &n[3], &a, &b) == 7, line);
    post_send(n[0], sge_at(n[1], n[2]), address, n[3], a, b);
  }
  puts("ok");
}

int main(void) {
  setlinebuf(stdout);
  open_device();
  printf("%u %d %" PRIuPTR " %u\n", qp->qp_num, FIRST_PSN, (uintptr_t)region, mr->rkey);
  for (char line[256]; fgets(line, sizeof line, stdin);) {
    if (strcmp(line, "poll\n")) obey(line);
    else print_completion();
  }
  return 0;
}
