//go:build linux && cgo

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

#define V10 "IBVERBS_1.0"
#define V11 "IBVERBS_1.1"
#define CM10 "RDMACM_1.0"

// library, version, result, name, parameters
#define SYMBOLS(X) \
	X(ibv, V11, struct abi_ibv_device **, ibv_get_device_list, (int *)) \
	X(ibv, V11, void, ibv_free_device_list, (void *)) \
	X(ibv, V11, void *, ibv_open_device, (void *)) \
	X(ibv, V11, int, ibv_close_device, (void *)) \
	X(ibv, V11, int, ibv_query_device, (void *, struct abi_ibv_device_attr *)) \
	X(ibv, V11, int, ibv_query_port, (void *, uint8_t, struct abi_ibv_port_attr *)) \
	X(ibv, V11, int, ibv_get_async_event, (void *, struct abi_ibv_async_event *)) \
	X(ibv, V11, void, ibv_ack_async_event, (struct abi_ibv_async_event *)) \
	X(ibv, V11, void *, ibv_alloc_pd, (void *)) \
	X(ibv, V11, int, ibv_dealloc_pd, (void *)) \
	X(ibv, V11, struct abi_ibv_mr *, ibv_reg_mr, (void *, void *, size_t, int)) \
	X(ibv, V11, int, ibv_dereg_mr, (void *)) \
	X(ibv, V10, struct abi_ibv_comp_channel *, ibv_create_comp_channel, (void *)) \
	X(ibv, V10, int, ibv_destroy_comp_channel, (void *)) \
	X(ibv, V11, void *, ibv_create_cq, (void *, int, void *, void *, int)) \
	X(ibv, V11, int, ibv_resize_cq, (void *, int)) \
	X(ibv, V11, int, ibv_destroy_cq, (void *)) \
	X(ibv, V11, int, ibv_get_cq_event, (void *, void **, void **)) \
	X(ibv, V11, void, ibv_ack_cq_events, (void *, unsigned)) \
	X(ibv, V11, void *, ibv_create_srq, (void *, struct abi_ibv_srq_init_attr *)) \
	X(ibv, V11, int, ibv_modify_srq, (void *, struct abi_ibv_srq_attr *, int)) \
	X(ibv, V11, int, ibv_destroy_srq, (void *)) \
	X(ibv, V11, void *, ibv_create_qp, (void *, struct abi_ibv_qp_init_attr *)) \
	X(ibv, V11, int, ibv_modify_qp, (void *, struct abi_ibv_qp_attr *, int)) \
	X(ibv, V11, int, ibv_destroy_qp, (void *)) \
	X(cm, CM10, struct abi_rdma_event_channel *, rdma_create_event_channel, (void)) \
	X(cm, CM10, void, rdma_destroy_event_channel, (void *)) \
	X(cm, CM10, int, rdma_get_cm_event, (void *, struct abi_rdma_cm_event **)) \
	X(cm, CM10, int, rdma_ack_cm_event, (struct abi_rdma_cm_event *)) \
	X(cm, CM10, int, rdma_create_id, (void *, void **, void *, int)) \
	X(cm, CM10, int, rdma_destroy_id, (void *)) \
	X(cm, CM10, int, rdma_set_option, (void *, int, int, void *, size_t)) \
	X(cm, CM10, int, rdma_bind_addr, (void *, void *)) \
	X(cm, CM10, int, rdma_listen, (void *, int)) \
	X(cm, CM10, int, rdma_resolve_addr, (void *, void *, void *, int)) \
	X(cm, CM10, int, rdma_resolve_route, (void *, int)) \
	X(cm, CM10, int, rdma_create_qp, (void *, void *, struct abi_ibv_qp_init_attr *)) \
	X(cm, CM10, int, rdma_connect, (void *, struct abi_rdma_conn_param *)) \
	X(cm, CM10, int, rdma_accept, (void *, struct abi_rdma_conn_param *)) \
	X(cm, CM10, int, rdma_reject, (void *, const void *, uint8_t)) \
	X(cm, CM10, int, rdma_notify, (void *, int)) \
	X(cm, CM10, int, rdma_disconnect, (void *))

#define DECLARE(library, version, result, name, parameters) static result(*name) parameters;
SYMBOLS(DECLARE)

// Older libraries lack this, the only way to ask for relaxed ordering.
static struct abi_ibv_mr *(*ibv_reg_mr_iova2)(void *, void *, size_t, uint64_t, unsigned);

static void *symbol(void *library, const char *name, const char *version) {
#ifdef __GLIBC__
	return dlvsym(library, name, version);
#else
	(void)version; // musl binds the default version, which is the one wanted
	return dlsym(library, name);
#endif
}

static const char *load_error(void) {
	static char text[512];
	const char *why = dlerror();
	snprintf(text, sizeof text, "%s", why ? why : "unknown error");
	return text;
}

const char *sdpnet_load(void) {
	void *ibv = dlopen("libibverbs.so.1", RTLD_NOW);
	if (!ibv)
		return load_error();
	void *cm = dlopen("librdmacm.so.1", RTLD_NOW);
	if (!cm)
		return load_error();
#define RESOLVE(library, version, result, name, parameters) \
	if (!(name = (result(*) parameters)symbol(library, #name, version))) \
		return load_error();
	SYMBOLS(RESOLVE)
	ibv_reg_mr_iova2 = symbol(ibv, "ibv_reg_mr_iova2", "IBVERBS_1.8");
	return NULL;
}

#define P(handle) ((void *)(handle))
#define AS(type, handle) ((struct abi_##type *)(handle))

// The libraries report failure in three ways: NULL or -1 with errno, and the
// errno itself, which some providers negate.
static int last_error(void) { return errno ? errno : EIO; }

static int status_of(int result) {
	if (result == -1)
		return last_error();
	return result < 0 ? -result : result;
}

static int created_of(void *object, sdpnet_handle *out) {
	*out = (sdpnet_handle)object;
	return object ? 0 : last_error();
}

// Not every failure sets errno, so it is cleared before each call.
#define FRESH(call) (errno = 0, (call))
#define status(call) status_of(FRESH(call))
#define created(call, out) created_of(FRESH(call), out)

int sdpnet_device_list(sdpnet_handle *list, int *n) { return created(ibv_get_device_list(n), list); }
void sdpnet_free_device_list(sdpnet_handle list) { ibv_free_device_list(P(list)); }
void sdpnet_close_device(sdpnet_handle ctx) { ibv_close_device(P(ctx)); }

void sdpnet_listed_device(sdpnet_handle list, int i, struct abi_ibv_device *dev) {
	*dev = *((struct abi_ibv_device **)list)[i];
}

int sdpnet_open_device(sdpnet_handle list, int i, sdpnet_handle *ctx) {
	return created(ibv_open_device(((void **)list)[i]), ctx);
}

void sdpnet_context_fds(sdpnet_handle ctx, int *cmd, int *async) {
	*cmd = AS(ibv_context, ctx)->cmd_fd;
	*async = AS(ibv_context, ctx)->async_fd;
}

int sdpnet_query_device(sdpnet_handle ctx, struct abi_ibv_device *dev, struct abi_ibv_device_attr *attr, int *vectors) {
	*vectors = AS(ibv_context, ctx)->num_comp_vectors;
	*dev = *AS(ibv_context, ctx)->device;
	return status(ibv_query_device(P(ctx), attr));
}

int sdpnet_query_port(sdpnet_handle ctx, uint8_t port, struct abi_ibv_port_attr *attr) {
	return status(ibv_query_port(P(ctx), port, attr));
}

int sdpnet_async_event(sdpnet_handle ctx, struct sdpnet_async_event *out) {
	struct abi_ibv_async_event e = {0};
	if (FRESH(ibv_get_async_event(P(ctx), &e)))
		return last_error();
	out->type = e.event_type;
	out->object = (sdpnet_handle)e.element;
	if (e.event_type == ABI_IBV_EVENT_PORT_ACTIVE || e.event_type == ABI_IBV_EVENT_PORT_ERR) {
		int port;
		memcpy(&port, &e.element, sizeof port);
		out->object = port;
	}
	// Until the event is acknowledged, its QP cannot be destroyed.
	if ((e.event_type >= ABI_IBV_EVENT_QP_FATAL && e.event_type <= ABI_IBV_EVENT_PATH_MIG_ERR) ||
	    e.event_type == ABI_IBV_EVENT_QP_LAST_WQE_REACHED)
		out->qp_num = AS(ibv_qp, e.element)->qp_num;
	ibv_ack_async_event(&e);
	return 0;
}

int sdpnet_alloc_pd(sdpnet_handle ctx, sdpnet_handle *pd) { return created(ibv_alloc_pd(P(ctx)), pd); }
int sdpnet_dealloc_pd(sdpnet_handle pd) { return status(ibv_dealloc_pd(P(pd))); }
int sdpnet_dereg_mr(sdpnet_handle mr) { return status(ibv_dereg_mr(P(mr))); }

int sdpnet_reg_mr(sdpnet_handle pd, uintptr_t addr, size_t len, int access, sdpnet_handle *mr, uint32_t *lkey, uint32_t *rkey) {
	// Relaxed ordering is safe because only a completion says that bytes have landed.
	// A kernel or device that does not know the flag ignores it.
	struct abi_ibv_mr *m = FRESH(ibv_reg_mr_iova2
		? ibv_reg_mr_iova2(P(pd), P(addr), len, addr, access | ABI_IBV_ACCESS_RELAXED_ORDERING)
		: ibv_reg_mr(P(pd), P(addr), len, access));
	if (m) {
		*lkey = m->lkey;
		*rkey = m->rkey;
	}
	return created_of(m, mr);
}

int sdpnet_alloc_mw(sdpnet_handle pd, sdpnet_handle *mw, uint32_t *rkey) {
	struct abi_ibv_context_ops *ops = &AS(ibv_pd, pd)->context->ops;
	if (!ops->alloc_mw)
		return EOPNOTSUPP;
	struct abi_ibv_mw *w = FRESH(ops->alloc_mw(P(pd), ABI_IBV_MW_TYPE_2));
	if (w)
		*rkey = w->rkey;
	return created_of(w, mw);
}

int sdpnet_dealloc_mw(sdpnet_handle mw) { return status(AS(ibv_mw, mw)->context->ops.dealloc_mw(P(mw))); }

int sdpnet_create_comp_channel(sdpnet_handle ctx, sdpnet_handle *ch, int *fd) {
	struct abi_ibv_comp_channel *c = FRESH(ibv_create_comp_channel(P(ctx)));
	if (c)
		*fd = c->fd;
	return created_of(c, ch);
}

int sdpnet_destroy_comp_channel(sdpnet_handle ch) { return status(ibv_destroy_comp_channel(P(ch))); }

int sdpnet_cq_event(sdpnet_handle ch) {
	void *cq, *context;
	if (FRESH(ibv_get_cq_event(P(ch), &cq, &context)))
		return last_error();
	ibv_ack_cq_events(cq, 1);
	return 0;
}

int sdpnet_create_cq(sdpnet_handle ctx, int n, sdpnet_handle ch, unsigned vector, sdpnet_handle *cq) {
	int vectors = AS(ibv_context, ctx)->num_comp_vectors;
	return created(ibv_create_cq(P(ctx), n, NULL, P(ch), vectors > 0 ? vector % vectors : 0), cq);
}

int sdpnet_resize_cq(sdpnet_handle cq, int n) { return status(ibv_resize_cq(P(cq), n)); }
int sdpnet_destroy_cq(sdpnet_handle cq) { return status(ibv_destroy_cq(P(cq))); }
int sdpnet_arm_cq(sdpnet_handle cq) { return status(AS(ibv_cq, cq)->context->ops.req_notify_cq(P(cq), 0)); }

int sdpnet_poll_cq(sdpnet_handle cq, struct abi_ibv_wc *wc, int n) {
	return AS(ibv_cq, cq)->context->ops.poll_cq(P(cq), n, wc);
}

int sdpnet_create_srq(sdpnet_handle pd, uint32_t n, sdpnet_handle *srq) {
	struct abi_ibv_srq_init_attr init = {.attr = {.max_wr = n, .max_sge = 1}};
	return created(ibv_create_srq(P(pd), &init), srq);
}

int sdpnet_arm_srq(sdpnet_handle srq, uint32_t limit) {
	struct abi_ibv_srq_attr attr = {.srq_limit = limit};
	return status(ibv_modify_srq(P(srq), &attr, ABI_IBV_SRQ_LIMIT));
}

int sdpnet_destroy_srq(sdpnet_handle srq) { return status(ibv_destroy_srq(P(srq))); }

// CHAIN is the most requests that are linked on the stack for one doorbell.
#define CHAIN 32

static int post_recvs(int (*post)(void *, struct abi_ibv_recv_wr *, struct abi_ibv_recv_wr **), void *queue,
		      const struct sdpnet_recv *r, int n) {
	struct abi_ibv_recv_wr wr[CHAIN], *bad;
	struct abi_ibv_sge sge[CHAIN];
	while (n > 0) {
		int count = n < CHAIN ? n : CHAIN;
		for (int i = 0; i < count; i++, r++) {
			sge[i] = (struct abi_ibv_sge){r->addr, r->len, r->lkey};
			wr[i] = (struct abi_ibv_recv_wr){r->id, &wr[i + 1], &sge[i], 1};
		}
		wr[count - 1].next = NULL;
		int result = status(post(queue, wr, &bad));
		if (result)
			return result;
		n -= count;
	}
	return 0;
}

static void fill_send(struct abi_ibv_send_wr *wr, struct abi_ibv_sge *sge, const struct sdpnet_send *s) {
	*sge = (struct abi_ibv_sge){s->addr, s->len, s->lkey};
	*wr = (struct abi_ibv_send_wr){
		.wr_id = s->id, .next = wr + 1, .sg_list = sge, .num_sge = s->len > 0, .opcode = s->op, .send_flags = s->flags,
	};
	switch (s->op) {
	case ABI_IBV_WR_BIND_MW:
		wr->num_sge = 0;
		wr->bind_mw.mw = P((uintptr_t)s->mw);
		wr->bind_mw.rkey = s->rkey;
		wr->bind_mw.bind_info = (struct abi_ibv_mw_bind_info){P((uintptr_t)s->mr), s->addr, s->len, s->access};
		break;
	case ABI_IBV_WR_LOCAL_INV:
	case ABI_IBV_WR_SEND_WITH_INV:
		wr->invalidate_rkey = s->rkey;
		break;
	default:
		wr->wr.rdma.remote_addr = s->remote_addr;
		wr->wr.rdma.rkey = s->rkey;
	}
}

int sdpnet_post_srq(sdpnet_handle srq, const struct sdpnet_recv *recvs, int n) {
	return post_recvs(AS(ibv_srq, srq)->context->ops.post_srq_recv, P(srq), recvs, n);
}

int sdpnet_post(sdpnet_handle qp, const struct sdpnet_recv *recvs, int nr, const struct sdpnet_send *sends, int ns) {
	struct abi_ibv_context_ops *ops = &AS(ibv_qp, qp)->context->ops;
	struct abi_ibv_send_wr wr[CHAIN], *bad;
	struct abi_ibv_sge sge[CHAIN];
	int result = post_recvs(ops->post_recv, P(qp), recvs, nr);
	while (ns > 0 && !result) {
		int count = ns < CHAIN ? ns : CHAIN;
		for (int i = 0; i < count; i++)
			fill_send(&wr[i], &sge[i], &sends[i]);
		wr[count - 1].next = NULL;
		result = status(ops->post_send(P(qp), wr, &bad));
		// Providers read the window's old key while they post, and leave the update to us.
		for (int i = 0; i < count && !result; i++)
			if (sends[i].op == ABI_IBV_WR_BIND_MW)
				AS(ibv_mw, (uintptr_t)sends[i].mw)->rkey = sends[i].rkey;
		sends += count;
		ns -= count;
	}
	return result;
}

int sdpnet_create_qp(sdpnet_handle id, sdpnet_handle pd, sdpnet_handle cq, sdpnet_handle srq,
		     struct abi_ibv_qp_cap *cap, sdpnet_handle *qp, uint32_t *num) {
	struct abi_ibv_qp_init_attr init = {
		.send_cq = P(cq), .recv_cq = P(cq), .srq = P(srq), .cap = *cap, .qp_type = ABI_IBV_QPT_RC,
	};
	if (FRESH(rdma_create_qp(P(id), P(pd), &init)))
		return last_error();
	*cap = init.cap;
	*qp = (sdpnet_handle)AS(rdma_cm_id, id)->qp;
	*num = AS(rdma_cm_id, id)->qp->qp_num;
	return 0;
}

int sdpnet_create_lone_qp(sdpnet_handle pd, sdpnet_handle cq, uint32_t *inline_data, sdpnet_handle *qp, uint32_t *num) {
	struct abi_ibv_qp_init_attr init = {
		.send_cq = P(cq), .recv_cq = P(cq), .cap = {1, 1, 1, 1, *inline_data}, .qp_type = ABI_IBV_QPT_RC,
	};
	struct abi_ibv_qp_attr attr = {.qp_state = ABI_IBV_QPS_INIT, .port_num = 1};
	int result = created(ibv_create_qp(P(pd), &init), qp);
	if (result)
		return result;
	*inline_data = init.cap.max_inline_data;
	*num = AS(ibv_qp, *qp)->qp_num;
	result = status(ibv_modify_qp(P(*qp), &attr, ABI_IBV_QP_STATE | ABI_IBV_QP_ACCESS_FLAGS | ABI_IBV_QP_PKEY_INDEX | ABI_IBV_QP_PORT));
	if (result)
		ibv_destroy_qp(P(*qp));
	return result;
}

void sdpnet_detach_qp(sdpnet_handle id) { AS(rdma_cm_id, id)->qp = NULL; }
int sdpnet_destroy_qp(sdpnet_handle qp) { return status(ibv_destroy_qp(P(qp))); }

int sdpnet_fail_qp(sdpnet_handle qp) {
	struct abi_ibv_qp_attr attr = {.qp_state = ABI_IBV_QPS_ERR};
	return status(ibv_modify_qp(P(qp), &attr, ABI_IBV_QP_STATE));
}

int sdpnet_set_rnr_timer(sdpnet_handle qp, uint8_t code) {
	struct abi_ibv_qp_attr attr = {.min_rnr_timer = code};
	return status(ibv_modify_qp(P(qp), &attr, ABI_IBV_QP_MIN_RNR_TIMER));
}

int sdpnet_create_event_channel(sdpnet_handle *ch, int *fd) {
	struct abi_rdma_event_channel *c = FRESH(rdma_create_event_channel());
	if (c)
		*fd = c->fd;
	return created_of(c, ch);
}

void sdpnet_destroy_event_channel(sdpnet_handle ch) { rdma_destroy_event_channel(P(ch)); }

int sdpnet_cm_event(sdpnet_handle ch, struct sdpnet_cm_event *out) {
	struct abi_rdma_cm_event *e;
	if (FRESH(rdma_get_cm_event(P(ch), &e)))
		return last_error();
	out->id = (sdpnet_handle)e->id;
	out->listener = (sdpnet_handle)e->listen_id;
	out->type = e->event;
	out->status = e->status;
	out->qp_num = e->param.conn.qp_num;
	out->responder_resources = e->param.conn.responder_resources;
	out->initiator_depth = e->param.conn.initiator_depth;
	out->len = e->param.conn.private_data ? e->param.conn.private_data_len : 0;
	if (out->len)
		memcpy(out->data, e->param.conn.private_data, out->len);
	rdma_ack_cm_event(e);
	return 0;
}

int sdpnet_create_id(sdpnet_handle ch, int space, sdpnet_handle *id) {
	void *made = NULL;
	int result = status(rdma_create_id(P(ch), &made, NULL, space));
	*id = (sdpnet_handle)made;
	return result;
}

void sdpnet_read_id(sdpnet_handle id, sdpnet_handle *ctx, uint8_t *port, struct abi_rdma_addr *addr) {
	*ctx = (sdpnet_handle)AS(rdma_cm_id, id)->verbs;
	*port = AS(rdma_cm_id, id)->port_num;
	*addr = AS(rdma_cm_id, id)->route.addr;
}

int sdpnet_set_v6only(sdpnet_handle id, int on) {
	return status(rdma_set_option(P(id), ABI_RDMA_OPTION_ID, ABI_RDMA_OPTION_ID_AFONLY, &on, sizeof on));
}

int sdpnet_set_tos(sdpnet_handle id, uint8_t tos) {
	return status(rdma_set_option(P(id), ABI_RDMA_OPTION_ID, ABI_RDMA_OPTION_ID_TOS, &tos, sizeof tos));
}

int sdpnet_set_ack_timeout(sdpnet_handle id, uint8_t exponent) {
	return status(rdma_set_option(P(id), ABI_RDMA_OPTION_ID, ABI_RDMA_OPTION_ID_ACK_TIMEOUT, &exponent, sizeof exponent));
}

int sdpnet_path_mtu(sdpnet_handle id) {
	struct abi_rdma_route *route = &AS(rdma_cm_id, id)->route;
	return route->num_paths > 0 ? route->path_rec->mtu : 0;
}

void sdpnet_path_gids(sdpnet_handle id, uint8_t gids[32]) {
	struct abi_rdma_route *route = &AS(rdma_cm_id, id)->route;
	if (route->num_paths > 0) {
		memcpy(gids, route->path_rec->sgid, 16);
		memcpy(gids + 16, route->path_rec->dgid, 16);
	}
}

int sdpnet_copy_path(sdpnet_handle id, sdpnet_handle from, int mtu) {
	const uint8_t exactly = 2 << 6, reversible = 1 << 7;
	const struct abi_ibv_sa_path_rec *r = AS(rdma_cm_id, from)->route.path_rec;
	struct abi_ibv_path_data data = {
		.flags = ABI_IBV_PATH_FLAG_GMP | ABI_IBV_PATH_FLAG_PRIMARY | ABI_IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = {
			.dlid = r->dlid, .slid = r->slid, .pkey = r->pkey, .tclass = r->traffic_class,
			.flowlabel_hoplimit = htonl(ntohl(r->flow_label) << 8 | r->hop_limit),
			.reversible_numpath = reversible | 1, .qosclass_sl = htons(r->sl),
			.mtu = exactly | mtu, .rate = exactly | r->rate, .packetlifetime = exactly | r->packet_life_time,
		},
	};
	memcpy(data.path.dgid, r->dgid, sizeof r->dgid);
	memcpy(data.path.sgid, r->sgid, sizeof r->sgid);
	return status(rdma_set_option(P(id), ABI_RDMA_OPTION_IB, ABI_RDMA_OPTION_IB_PATH, &data, sizeof data));
}

int sdpnet_connect(sdpnet_handle id, int accept, struct abi_rdma_conn_param *param, const uint8_t *data) {
	struct abi_rdma_conn_param p = *param;
	p.private_data = data;
	return status((accept ? rdma_accept : rdma_connect)(P(id), &p));
}

int sdpnet_destroy_id(sdpnet_handle id) { return status(rdma_destroy_id(P(id))); }
int sdpnet_bind(sdpnet_handle id, struct sockaddr_storage *addr) { return status(rdma_bind_addr(P(id), addr)); }
int sdpnet_listen(sdpnet_handle id, int backlog) { return status(rdma_listen(P(id), backlog)); }
int sdpnet_resolve_addr(sdpnet_handle id, struct sockaddr_storage *dst, int ms) { return status(rdma_resolve_addr(P(id), NULL, dst, ms)); }
int sdpnet_resolve_route(sdpnet_handle id, int ms) { return status(rdma_resolve_route(P(id), ms)); }
int sdpnet_reject(sdpnet_handle id, const uint8_t *data, uint8_t len) { return status(rdma_reject(P(id), data, len)); }
int sdpnet_establish(sdpnet_handle id) { return status(rdma_notify(P(id), ABI_IBV_EVENT_COMM_EST)); }
int sdpnet_disconnect(sdpnet_handle id) { return status(rdma_disconnect(P(id))); }
