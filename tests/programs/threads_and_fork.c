/* A thread that waits for an event can be cancelled, and a child cannot take its parent's event. */
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static void *await_cq_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;
	ibv_get_cq_event(channel, &cq, &context);
	return NULL;
}

static void *await_async_event(void *context)
{
	struct ibv_async_event event;
	ibv_get_async_event(context, &event);
	return NULL;
}

static void *await_cm_event(void *channel)
{
	struct rdma_cm_event *event;
	rdma_get_cm_event(channel, &event);
	return NULL;
}

static void *await_request(void *listener)
{
	struct rdma_cm_id *id;
	rdma_get_request(listener, &id);
	return NULL;
}

static int count_running_threads(void)
{
	glob_t threads;
	int running = 0;
	glob("/proc/self/task/*/stat", 0, NULL, &threads);
	for (size_t each = 0; each < threads.gl_pathc; each++) {
		char state;
		FILE *file = fopen(threads.gl_pathv[each], "r");
		if (!file)
			continue;
		running += fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state != 'S';
		fclose(file);
	}
	globfree(&threads);
	return running;
}

/* It sleeps before it looks, since under valgrind a thread that waits for its turn seems blocked. */
static void let_the_others_block(void)
{
	do
		usleep(1000);
	while (count_running_threads() > 1);
}

static void cancel(void *(*wait_for)(void *), void *argument)
{
	pthread_t thread;
	void *result = NULL;
	pthread_create(&thread, NULL, wait_for, argument);
	let_the_others_block();
	pthread_cancel(thread);
	pthread_join(thread, &result);
	assert(result == PTHREAD_CANCELED);
}

/* All of them may wake for the one event. Those that come too late can still be cancelled. */
static void cancel_the_rivals_for_an_event(struct rdma_event_channel *channel, struct sockaddr *peer)
{
	pthread_t threads[4];
	struct rdma_cm_id *id;
	for (int each = 0; each < 4; each++)
		pthread_create(&threads[each], NULL, await_cm_event, channel);
	let_the_others_block();
	rdma_create_id(channel, &id, NULL, RDMA_PS_TCP);
	rdma_resolve_addr(id, NULL, peer, 1000);
	let_the_others_block();
	for (int each = 0; each < 4; each++) {
		pthread_cancel(threads[each]);
		pthread_join(threads[each], NULL);
	}
}

static void *take_and_acknowledge(void *channel)
{
	struct rdma_cm_event *event;
	while (!rdma_get_cm_event(channel, &event))
		rdma_ack_cm_event(event);
	return NULL;
}

/* The thread has the event or leaves it whole: either way, the next one is not held up behind it. */
static void cancel_as_an_event_comes(struct rdma_event_channel *channel, struct sockaddr *peer)
{
	pthread_t thread;
	struct rdma_cm_id *ids[2], *last = NULL;
	struct rdma_cm_event *event;
	for (int each = 0; each < 2; each++)
		rdma_create_id(channel, &ids[each], NULL, RDMA_PS_TCP);
	pthread_create(&thread, NULL, take_and_acknowledge, channel);
	let_the_others_block();
	rdma_resolve_addr(ids[0], NULL, peer, 1000);
	pthread_cancel(thread);
	pthread_join(thread, NULL);
	rdma_resolve_addr(ids[1], NULL, peer, 1000);
	fcntl(channel->fd, F_SETFL, O_NONBLOCK);
	for (; !rdma_get_cm_event(channel, &event); rdma_ack_cm_event(event))
		last = event->id;
	assert(last == ids[1]);
}

int main(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct rdma_event_channel *channel = rdma_create_event_channel();
	cancel(await_cq_event, ibv_create_comp_channel(context));
	cancel(await_async_event, context);
	cancel(await_cm_event, channel);
	struct rdma_cm_id *listener;
	rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP);
	rdma_listen(listener, 1);
	cancel(await_request, listener);

	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	for (int round = 0; round < 50; round++) {
		cancel_the_rivals_for_an_event(rdma_create_event_channel(), (struct sockaddr *)&peer);
		cancel_as_an_event_comes(rdma_create_event_channel(), (struct sockaddr *)&peer);
	}

	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	int status = -1;
	rdma_create_id(channel, &id, NULL, RDMA_PS_TCP);
	rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 1000);
	fcntl(channel->fd, F_SETFL, O_NONBLOCK);
	if (fork() == 0)
		_exit(!(rdma_get_cm_event(channel, &event) == -1 && errno == EIO));
	wait(&status);
	assert(status == 0);
	return rdma_get_cm_event(channel, &event) || event->event != RDMA_CM_EVENT_ADDR_RESOLVED;
}
