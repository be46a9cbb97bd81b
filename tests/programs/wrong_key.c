// WRITEs to itself under a key that no region has, and then exits with the status that it is given.
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer) {
  struct ibv_qp_attr attr = {
      .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
      .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .timeout = 10, .retry_cnt = 7,
      .ah_attr = {.is_global = 1, .port_num = 1}};
  int failures = ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid);
  failures |= ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  attr.qp_state = IBV_QPS_RTR;
  failures |= ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  attr.qp_state = IBV_QPS_RTS;
  failures |= ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                           IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  assert(!failures);
}

static struct ibv_qp *create(struct ibv_pd *pd, struct ibv_cq *cq) {
  struct ibv_qp_init_attr init = {
      .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 8}, .sq_sig_all = 1};
  return ibv_create_qp(pd, &init);
}

int main(int count, char **arguments) {
  struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
  struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, NULL, 0);
  struct ibv_pd *pd = ibv_alloc_pd(context);
  struct ibv_qp *near = create(pd, cq), *far = create(pd, cq);
  connect_to(near, far);
  connect_to(far, near);

  struct ibv_sge text = {(uintptr_t) "hello", 5, 0};
  struct ibv_send_wr *refused, request = {
      .wr_id = 42, .sg_list = &text, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
      .send_flags = IBV_SEND_INLINE, .wr.rdma = {0x1000, 7}};
  int failure = ibv_post_send(near, &request, &refused);
  assert(!failure && count == 2);
  struct ibv_wc done;
  while (ibv_poll_cq(cq, 1, &done) == 0) {}
  return atoi(arguments[1]);
}
