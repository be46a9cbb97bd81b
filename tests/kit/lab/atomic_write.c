/* Each end sets a word of the other's by ATOMIC WRITE. With an address it connects; without, it listens. */
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <unistd.h>

#define MUST(call) if (call) return perror(#call), 1

int main(int argc, char **argv)
{
	static volatile uint64_t word;
	const uint64_t value = 0x0123456789abcdef;
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP, .ai_flags = argc > 1 ? 0 : RAI_PASSIVE }, *place;
	struct rdma_cm_id *id;
	MUST(rdma_getaddrinfo(argc > 1 ? argv[1] : "0.0.0.0", "7471", &hints, &place));
	MUST(rdma_create_ep(&id, place, NULL, NULL));
	MUST(argc == 1 && (rdma_listen(id, 1) || rdma_get_request(id, &id)));
	struct ibv_qp_init_attr_ex init = { .cap = { 1, 1, 1, 1, 8 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE };
	MUST(rdma_create_qp_ex(id, &init));

	struct ibv_mr *mr = rdma_reg_write(id, (void *)&word, sizeof word);
	uint64_t ours[2] = { (uintptr_t)&word, mr->rkey }, theirs[2];
	struct rdma_conn_param terms = { ours, sizeof ours, 1, 1, .retry_count = 7 };
	MUST(argc > 1 && rdma_connect(id, &terms));
	memcpy(theirs, id->event->param.conn.private_data, sizeof theirs);
	MUST(argc == 1 && rdma_accept(id, &terms));

	/* The listener goes second, so that neither leaves before the other's request. */
	while (argc == 1 && word != value)
		usleep(1000);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(id->qp);
	struct ibv_wc done;
	ibv_wr_start(qp);
	ibv_wr_atomic_write(qp, theirs[1], theirs[0], &value);
	MUST(ibv_wr_complete(qp));
	MUST(rdma_get_send_comp(id, &done) != 1 || done.status || done.opcode != IBV_WC_ATOMIC_WRITE);
	while (word != value)
		usleep(1000);
	/* The last ACK is the caller's, so it stays until the listener has that and hangs up. */
	struct rdma_cm_event *event;
	MUST(argc == 1 && rdma_disconnect(id));
	MUST(argc > 1 && (rdma_get_cm_event(id->channel, &event) || event->event != RDMA_CM_EVENT_DISCONNECTED));
	return 0;
}
