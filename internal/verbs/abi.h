// The part of the libibverbs and librdmacm ABI that this package uses. A struct
// that only the library allocates is declared as far as the last field read.
// abi_test.go compares every named field with the real headers.
#ifndef SDPNET_ABI_H
#define SDPNET_ABI_H

#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

struct abi_ibv_device {
	void *_ops[2];
	int node_type;
	int transport_type;
	char name[64];
	char dev_name[64];
	char dev_path[256];
	char ibdev_path[256];
};

struct abi_ibv_device_attr {
	char fw_ver[64];
	uint64_t node_guid;
	uint64_t sys_image_guid;
	uint64_t max_mr_size;
	uint64_t page_size_cap;
	uint32_t vendor_id;
	uint32_t _ids[2];
	int max_qp;
	int max_qp_wr;
	unsigned device_cap_flags;
	int _sge[2];
	int max_cq;
	int max_cqe;
	int max_mr;
	int max_pd;
	int max_qp_rd_atom;
	int _rd_atom[2];
	int max_qp_init_rd_atom;
	int _ee[4];
	int max_mw;
	int _other[8];
	int max_srq;
	int max_srq_wr;
	int max_srq_sge;
	uint16_t max_pkeys;
	uint8_t local_ca_ack_delay;
	uint8_t phys_port_cnt;
};

struct abi_ibv_port_attr {
	int state;
	int max_mtu;
	int active_mtu;
	int gid_tbl_len;
	uint32_t port_cap_flags;
	uint32_t max_msg_sz;
	uint32_t _counters[2];
	uint16_t _lids[3];
	uint8_t _link[8];
	uint8_t link_layer;
	uint8_t _rest[16]; // newer releases have added fields
};

struct abi_ibv_wc {
	uint64_t wr_id;
	int status;
	int opcode;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t invalidated_rkey;
	uint32_t qp_num;
	uint32_t src_qp;
	unsigned wc_flags;
	uint16_t _path[3];
};

struct abi_ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct abi_ibv_mw_bind_info {
	void *mr;
	uint64_t addr;
	uint64_t length;
	unsigned mw_access_flags;
};

struct abi_ibv_send_wr {
	uint64_t wr_id;
	struct abi_ibv_send_wr *next;
	struct abi_ibv_sge *sg_list;
	int num_sge;
	int opcode;
	unsigned send_flags;
	uint32_t invalidate_rkey;
	union {
		struct {
			uint64_t remote_addr;
			uint32_t rkey;
		} rdma;
		struct {
			uint64_t operands[3];
			uint32_t rkey;
		} _atomic;
	} wr;
	uint32_t _xrc;
	struct {
		void *mw;
		uint32_t rkey;
		struct abi_ibv_mw_bind_info bind_info;
	} bind_mw;
};

struct abi_ibv_recv_wr {
	uint64_t wr_id;
	struct abi_ibv_recv_wr *next;
	struct abi_ibv_sge *sg_list;
	int num_sge;
};

struct abi_ibv_context_ops {
	void *_a[7];
	void *(*alloc_mw)(void *pd, int type);
	void *_b;
	int (*dealloc_mw)(void *mw);
	void *_c;
	int (*poll_cq)(void *cq, int n, struct abi_ibv_wc *wc);
	int (*req_notify_cq)(void *cq, int solicited_only);
	void *_d[7];
	int (*post_srq_recv)(void *srq, struct abi_ibv_recv_wr *wr, struct abi_ibv_recv_wr **bad);
	void *_e[4];
	int (*post_send)(void *qp, struct abi_ibv_send_wr *wr, struct abi_ibv_send_wr **bad);
	int (*post_recv)(void *qp, struct abi_ibv_recv_wr *wr, struct abi_ibv_recv_wr **bad);
	void *_f[5];
};

struct abi_ibv_context {
	struct abi_ibv_device *device;
	struct abi_ibv_context_ops ops;
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
};

struct abi_ibv_pd {
	struct abi_ibv_context *context;
};

struct abi_ibv_mr {
	struct abi_ibv_context *context;
	void *pd;
	void *addr;
	size_t length;
	uint32_t handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct abi_ibv_mw {
	struct abi_ibv_context *context;
	void *pd;
	uint32_t rkey;
};

struct abi_ibv_comp_channel {
	struct abi_ibv_context *context;
	int fd;
};

struct abi_ibv_cq {
	struct abi_ibv_context *context;
	void *channel;
	void *cq_context;
	uint32_t handle;
	int cqe;
};

struct abi_ibv_srq {
	struct abi_ibv_context *context;
};

struct abi_ibv_srq_attr {
	uint32_t max_wr;
	uint32_t max_sge;
	uint32_t srq_limit;
};

struct abi_ibv_srq_init_attr {
	void *srq_context;
	struct abi_ibv_srq_attr attr;
};

struct abi_ibv_qp {
	struct abi_ibv_context *context;
	void *_links[5];
	uint32_t handle;
	uint32_t qp_num;
};

struct abi_ibv_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct abi_ibv_qp_init_attr {
	void *qp_context;
	void *send_cq;
	void *recv_cq;
	void *srq;
	struct abi_ibv_qp_cap cap;
	int qp_type;
	int sq_sig_all;
};

struct abi_ibv_qp_attr {
	int qp_state;
	uint32_t _a[8];
	struct abi_ibv_qp_cap cap;
	uint64_t _paths[8];
	uint8_t _b[8];
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t _c[6];
	uint32_t rate_limit;
};

struct abi_ibv_async_event {
	void *element;
	int event_type;
};

struct abi_rdma_event_channel {
	int fd;
};

struct abi_rdma_addr {
	struct sockaddr_storage src_storage;
	struct sockaddr_storage dst_storage;
	uint64_t _gids[4];
	uint16_t _pkey;
};

struct abi_ibv_sa_path_rec {
	uint8_t dgid[16];
	uint8_t sgid[16];
	uint16_t dlid;
	uint16_t slid;
	int raw_traffic;
	uint32_t flow_label;
	uint8_t hop_limit;
	uint8_t traffic_class;
	int reversible;
	uint8_t numb_path;
	uint16_t pkey;
	uint8_t sl;
	uint8_t mtu_selector;
	uint8_t mtu;
	uint8_t rate_selector;
	uint8_t rate;
	uint8_t packet_life_time_selector;
	uint8_t packet_life_time;
};

struct abi_ibv_path_record {
	uint64_t service_id;
	uint8_t dgid[16];
	uint8_t sgid[16];
	uint16_t dlid;
	uint16_t slid;
	uint32_t flowlabel_hoplimit;
	uint8_t tclass;
	uint8_t reversible_numpath;
	uint16_t pkey;
	uint16_t qosclass_sl;
	uint8_t mtu;
	uint8_t rate;
	uint8_t packetlifetime;
	uint8_t _rest[7];
};

struct abi_ibv_path_data {
	uint32_t flags;
	uint32_t reserved;
	struct abi_ibv_path_record path;
};

struct abi_rdma_route {
	struct abi_rdma_addr addr;
	struct abi_ibv_sa_path_rec *path_rec;
	int num_paths;
};

struct abi_rdma_cm_id {
	struct abi_ibv_context *verbs;
	void *channel;
	void *context;
	struct abi_ibv_qp *qp;
	struct abi_rdma_route route;
	int ps;
	uint8_t port_num;
};

struct abi_rdma_conn_param {
	const void *private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t flow_control;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t srq;
	uint32_t qp_num;
};

struct abi_rdma_cm_event {
	struct abi_rdma_cm_id *id;
	struct abi_rdma_cm_id *listen_id;
	int event;
	int status;
	union {
		struct abi_rdma_conn_param conn;
		uint64_t _align;
	} param;
};

enum {
	ABI_IBV_TRANSPORT_IWARP = 1,
	ABI_IBV_LINK_LAYER_ETHERNET = 2,
	ABI_IBV_QPT_RC = 2,
	ABI_IBV_QPS_INIT = 1,
	ABI_IBV_QPS_ERR = 6,
	ABI_IBV_QP_STATE = 1,
	ABI_IBV_QP_ACCESS_FLAGS = 1 << 3,
	ABI_IBV_QP_PKEY_INDEX = 1 << 4,
	ABI_IBV_QP_PORT = 1 << 5,
	ABI_IBV_QP_MIN_RNR_TIMER = 1 << 15,
	ABI_IBV_SRQ_LIMIT = 2,
	ABI_IBV_MW_TYPE_2 = 2,
	ABI_IBV_WR_LOCAL_INV = 7,
	ABI_IBV_WR_BIND_MW = 8,
	ABI_IBV_WR_SEND_WITH_INV = 9,
	ABI_IBV_EVENT_QP_FATAL = 1,
	ABI_IBV_EVENT_PATH_MIG_ERR = 7,
	ABI_IBV_EVENT_PORT_ACTIVE = 9,
	ABI_IBV_EVENT_PORT_ERR = 10,
	ABI_IBV_EVENT_QP_LAST_WQE_REACHED = 16,
	ABI_IBV_EVENT_COMM_EST = 4,
	ABI_IBV_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23,
	ABI_IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
	ABI_IBV_DEVICE_MEM_MGT_EXTENSIONS = 1 << 21,
	ABI_IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
	ABI_IBV_PATH_FLAG_GMP = 1,
	ABI_IBV_PATH_FLAG_PRIMARY = 2,
	ABI_IBV_PATH_FLAG_BIDIRECTIONAL = 40,
	ABI_RDMA_OPTION_IB = 1,
	ABI_RDMA_OPTION_IB_PATH = 1,
	ABI_RDMA_OPTION_ID = 0,
	ABI_RDMA_OPTION_ID_TOS = 0,
	ABI_RDMA_OPTION_ID_AFONLY = 2,
	ABI_RDMA_OPTION_ID_ACK_TIMEOUT = 3,
};

#endif
