/* Threads share a context, a CQ and a counter, while they make, use and destroy queue pairs. */
#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 16, ROUNDS = 20, ADDS = 10, BYTES = 20000 };
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *counter_mr;
static uint64_t counter;

static struct ibv_qp *create_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = type, .sq_sig_all = 1 };
	return ibv_create_qp(pd, &init);
}

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num, .ah_attr = { .is_global = 1, .port_num = 1 }, .max_dest_rd_atomic = 1,
		.max_rd_atomic = 1, .timeout = 16, .retry_cnt = 7 };
	int failed = ibv_query_gid(pd->context, 1, 0, &a.ah_attr.grh.dgid);
	failed |= ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
	a.qp_state = IBV_QPS_RTR;
	failed |= ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	a.qp_state = IBV_QPS_RTS;
	failed |= ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		IBV_QP_MAX_QP_RD_ATOMIC);
	assert(!failed);
}

/* Whichever thread polls a completion tells its owner. */
static void perform(struct ibv_qp *qp, struct ibv_send_wr work, struct ibv_sge sge)
{
	atomic_int done = 0;
	struct ibv_send_wr *bad;
	work.wr_id = (uintptr_t)&done, work.sg_list = &sge, work.num_sge = 1;
	int failed = ibv_post_send(qp, &work, &bad);
	assert(!failed);
	for (struct ibv_wc wc; !done;)
		if (ibv_poll_cq(cq, 1, &wc) == 1) {
			assert(wc.status == IBV_WC_SUCCESS);
			*(atomic_int *)wc.wr_id = 1;
		}
}

static void *work(void *number)
{
	for (int round = 0; round < ROUNDS; round++) {
		struct ibv_qp *one = create_qp(IBV_QPT_RC), *other = create_qp(IBV_QPT_RC);
		char bytes[2][BYTES] = { 0 };
		struct ibv_mr *mr = ibv_reg_mr(pd, bytes, sizeof bytes, ALL);
		connect_to(one, other), connect_to(other, one);
		memset(bytes[0], (int)(intptr_t)number + round, BYTES);
		perform(one, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)bytes[1], mr->rkey } },
			(struct ibv_sge){ (uintptr_t)bytes[0], BYTES, mr->lkey });
		assert(!memcmp(bytes[0], bytes[1], BYTES));
		for (int add = 0; add < ADDS; add++)
			perform(other, (struct ibv_send_wr){ .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
					.wr.atomic = { (uintptr_t)&counter, 1, 0, counter_mr->rkey } },
				(struct ibv_sge){ (uintptr_t)bytes[0], 8, mr->lkey });
		int failed = ibv_destroy_qp(one) || ibv_destroy_qp(other) || ibv_dereg_mr(mr);
		assert(!failed);
	}
	return NULL;
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	pd = ibv_alloc_pd(context), cq = ibv_create_cq(context, THREADS, NULL, channel, 0);
	counter_mr = ibv_reg_mr(pd, &counter, sizeof counter, ALL);
	pthread_t threads[THREADS];
	for (intptr_t i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, work, (void *)(i + 1));
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	assert(counter == THREADS * ROUNDS * ADDS && channel->refcnt == 1);

	/* What is still in use cannot be destroyed, but goes with its context. */
	union ibv_gid group = { .raw = { [10] = 0xff, 0xff, 239, 1, 1, 1 } };
	struct ibv_qp *member = create_qp(IBV_QPT_UD);
	int async_fd = context->async_fd;
	return ibv_attach_mcast(member, &group, 0) || ibv_destroy_qp(member) != EBUSY || ibv_dealloc_pd(pd) != EBUSY ||
		ibv_close_device(context) || close(async_fd) == 0;
}
