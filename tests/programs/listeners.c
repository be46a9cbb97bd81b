/* What a server counts on: shared ports, and an event behind every readable descriptor. */
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#define MUST(holds) ({ int held = (holds); assert(held && #holds); })

static struct rdma_event_channel *channel;
static struct sockaddr_in here = { .sin_family = AF_INET, .sin_port = 7000 };

static struct rdma_cm_id *create(enum rdma_port_space space, int option)
{
	struct rdma_cm_id *id;
	int on = 1;
	MUST(!rdma_create_id(channel, &id, NULL, space) && !rdma_set_option(id, RDMA_OPTION_ID, option, &on, sizeof on));
	return id;
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	MUST(!rdma_get_cm_event(channel, &event) && event->event == type);
	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static int is_readable(int milliseconds)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, milliseconds);
}

static struct rdma_cm_id *ask(enum rdma_port_space space)
{
	struct rdma_cm_id *id = create(space, RDMA_OPTION_ID_AFONLY);
	MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&here, 1000));
	MUST(!rdma_resolve_route(expect(RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
	MUST(!rdma_connect(expect(RDMA_CM_EVENT_ROUTE_RESOLVED), &(struct rdma_conn_param){ .qp_num = 5 }));
	MUST(is_readable(20000));
	return id;
}

/* Messages keep their order, so all before it have arrived when a closed port's refusal has. */
static void await_all_that_was_sent(void)
{
	struct rdma_event_channel *usual = channel;
	channel = rdma_create_event_channel();
	here.sin_port++;
	ask(RDMA_PS_TCP);
	expect(RDMA_CM_EVENT_REJECTED);
	here.sin_port--;
	channel = usual;
}

int main(void)
{
	channel = rdma_create_event_channel();
	struct sockaddr *address = (struct sockaddr *)&here;
	struct rdma_cm_id *first = create(RDMA_PS_TCP, RDMA_OPTION_ID_REUSEADDR), *second = create(RDMA_PS_TCP, RDMA_OPTION_ID_REUSEADDR);
	here.sin_addr.s_addr = inet_addr("127.0.1.1");
	MUST(rdma_bind_addr(first, address) && errno == EADDRNOTAVAIL);
	here.sin_addr.s_addr = inet_addr("127.0.0.1");
	MUST(!rdma_bind_addr(first, address) && !rdma_bind_addr(second, address));
	MUST(!rdma_listen(first, 1) && rdma_listen(second, 1) && errno == EADDRINUSE);
	struct rdma_cm_id *other_family = create(RDMA_PS_TCP, RDMA_OPTION_ID_AFONLY);
	struct sockaddr_in6 anywhere = { .sin6_family = AF_INET6, .sin6_port = here.sin_port };
	MUST(!rdma_bind_addr(other_family, (struct sockaddr *)&anywhere) && !rdma_listen(other_family, 1));

	rdma_destroy_id(ask(RDMA_PS_TCP));
	await_all_that_was_sent();
	struct rdma_cm_id *withdrawn = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
	MUST(expect(RDMA_CM_EVENT_REJECTED) == withdrawn);

	struct rdma_cm_id *datagrams = create(RDMA_PS_UDP, RDMA_OPTION_ID_AFONLY);
	MUST(!rdma_bind_addr(datagrams, address) && !rdma_listen(datagrams, 1));
	struct rdma_cm_id *client = ask(RDMA_PS_UDP);
	MUST(!rdma_accept(expect(RDMA_CM_EVENT_CONNECT_REQUEST), &(struct rdma_conn_param){ .qp_num = 6 }));
	MUST(expect(RDMA_CM_EVENT_ESTABLISHED) == client);
	return is_readable(100);
}
