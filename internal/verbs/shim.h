// What Go calls. Handles travel as integers, since Go never follows them. A
// function that returns int gives 0 or an errno, unless it says otherwise.
#ifndef SDPNET_SHIM_H
#define SDPNET_SHIM_H

#include "abi.h"

typedef uintptr_t sdpnet_handle;

// These two mirror SendWR and RecvWR in types.go.
struct sdpnet_send {
	uint64_t id, addr, remote_addr, mw, mr;
	uint32_t len, lkey, rkey, access, op, flags;
};

struct sdpnet_recv {
	uint64_t id, addr;
	uint32_t len, lkey;
};

struct sdpnet_async_event {
	sdpnet_handle object;
	int type;
	uint32_t qp_num;
};

struct sdpnet_cm_event {
	sdpnet_handle id, listener;
	int type, status;
	uint32_t qp_num;
	uint8_t responder_resources, initiator_depth, len;
	uint8_t data[255];
};

// sdpnet_load returns NULL, or what is missing.
const char *sdpnet_load(void);

int sdpnet_device_list(sdpnet_handle *list, int *n);
void sdpnet_free_device_list(sdpnet_handle list);
int sdpnet_open_device(sdpnet_handle list, int i, sdpnet_handle *ctx);
void sdpnet_close_device(sdpnet_handle ctx);
void sdpnet_listed_device(sdpnet_handle list, int i, struct abi_ibv_device *dev);
void sdpnet_context_fds(sdpnet_handle ctx, int *cmd, int *async);
int sdpnet_query_device(sdpnet_handle ctx, struct abi_ibv_device *dev, struct abi_ibv_device_attr *attr, int *vectors);
int sdpnet_query_port(sdpnet_handle ctx, uint8_t port, struct abi_ibv_port_attr *attr);
int sdpnet_async_event(sdpnet_handle ctx, struct sdpnet_async_event *out);

int sdpnet_alloc_pd(sdpnet_handle ctx, sdpnet_handle *pd);
int sdpnet_dealloc_pd(sdpnet_handle pd);
int sdpnet_reg_mr(sdpnet_handle pd, uintptr_t addr, size_t len, int access, sdpnet_handle *mr, uint32_t *lkey, uint32_t *rkey);
int sdpnet_dereg_mr(sdpnet_handle mr);
int sdpnet_alloc_mw(sdpnet_handle pd, sdpnet_handle *mw, uint32_t *rkey);
int sdpnet_dealloc_mw(sdpnet_handle mw);

int sdpnet_create_comp_channel(sdpnet_handle ctx, sdpnet_handle *ch, int *fd);
int sdpnet_destroy_comp_channel(sdpnet_handle ch);
int sdpnet_cq_event(sdpnet_handle ch);
int sdpnet_create_cq(sdpnet_handle ctx, int n, sdpnet_handle ch, unsigned vector, sdpnet_handle *cq);
int sdpnet_resize_cq(sdpnet_handle cq, int n);
int sdpnet_destroy_cq(sdpnet_handle cq);
int sdpnet_arm_cq(sdpnet_handle cq);
// sdpnet_poll_cq returns a count, or a negative number.
int sdpnet_poll_cq(sdpnet_handle cq, struct abi_ibv_wc *wc, int n);

int sdpnet_create_srq(sdpnet_handle pd, uint32_t n, sdpnet_handle *srq);
int sdpnet_arm_srq(sdpnet_handle srq, uint32_t limit);
int sdpnet_destroy_srq(sdpnet_handle srq);
int sdpnet_post_srq(sdpnet_handle srq, const struct sdpnet_recv *recvs, int n);

int sdpnet_create_qp(sdpnet_handle id, sdpnet_handle pd, sdpnet_handle cq, sdpnet_handle srq,
		     struct abi_ibv_qp_cap *cap, sdpnet_handle *qp, uint32_t *num);
int sdpnet_create_lone_qp(sdpnet_handle pd, sdpnet_handle cq, uint32_t *inline_data, sdpnet_handle *qp, uint32_t *num);
void sdpnet_detach_qp(sdpnet_handle id);
int sdpnet_fail_qp(sdpnet_handle qp);
int sdpnet_set_rnr_timer(sdpnet_handle qp, uint8_t code);
int sdpnet_destroy_qp(sdpnet_handle qp);
int sdpnet_post(sdpnet_handle qp, const struct sdpnet_recv *recvs, int nr, const struct sdpnet_send *sends, int ns);

int sdpnet_create_event_channel(sdpnet_handle *ch, int *fd);
void sdpnet_destroy_event_channel(sdpnet_handle ch);
int sdpnet_cm_event(sdpnet_handle ch, struct sdpnet_cm_event *out);
int sdpnet_create_id(sdpnet_handle ch, int space, sdpnet_handle *id);
int sdpnet_destroy_id(sdpnet_handle id);
void sdpnet_read_id(sdpnet_handle id, sdpnet_handle *ctx, uint8_t *port, struct abi_rdma_addr *addr);
int sdpnet_set_v6only(sdpnet_handle id, int on);
int sdpnet_set_tos(sdpnet_handle id, uint8_t tos);
int sdpnet_set_ack_timeout(sdpnet_handle id, uint8_t exponent);
int sdpnet_bind(sdpnet_handle id, struct sockaddr_storage *addr);
int sdpnet_listen(sdpnet_handle id, int backlog);
int sdpnet_resolve_addr(sdpnet_handle id, struct sockaddr_storage *dst, int ms);
int sdpnet_resolve_route(sdpnet_handle id, int ms);
// sdpnet_path_mtu returns the code of the path's MTU, or 0 if there is no path.
int sdpnet_path_mtu(sdpnet_handle id);
// sdpnet_path_gids gives our GID and then the peer's, or nothing if there is no path.
void sdpnet_path_gids(sdpnet_handle id, uint8_t gids[32]);
int sdpnet_copy_path(sdpnet_handle id, sdpnet_handle from, int mtu);
int sdpnet_connect(sdpnet_handle id, int accept, struct abi_rdma_conn_param *param, const uint8_t *data);
int sdpnet_reject(sdpnet_handle id, const uint8_t *data, uint8_t len);
int sdpnet_establish(sdpnet_handle id);
int sdpnet_disconnect(sdpnet_handle id);

int sdpnet_on_readable(int fd, uintptr_t callback);

#endif
