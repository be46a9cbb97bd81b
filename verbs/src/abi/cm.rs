//! `rdma/rdma_cma.h`

use std::ffi::{c_int, c_void};

use super::{ibv_ah_attr, ibv_context};

structures! {
    whole struct rdma_event_channel {
        fd: c_int,
    }
    start struct rdma_addr {
        src_storage: [u64; 16],
        dst_storage: [u64; 16],
    }
    start struct rdma_route {
        addr: rdma_addr,
    }
    start struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut c_void,
        route: rdma_route,
    }
    whole struct rdma_conn_param {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    whole struct rdma_ud_param {
        private_data: *const u8,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }
    whole union event_param = "MEMBER(rdma_cm_event, param)" {
        conn: rdma_conn_param,
        ud: rdma_ud_param,
    }
    whole struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param: event_param,
    }
}

constants! {
    RDMA_PS_TCP = 0x106,
    RDMA_PS_UDP = 0x111,
    RDMA_OPTION_ID = 0,
    RDMA_OPTION_ID_TOS = 0,
    RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ADDR_ERROR = 1,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_ROUTE_ERROR = 3,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
    RDMA_CM_EVENT_CONNECT_ERROR = 6,
    RDMA_CM_EVENT_UNREACHABLE = 7,
    RDMA_CM_EVENT_REJECTED = 8,
    RDMA_CM_EVENT_ESTABLISHED = 9,
    RDMA_CM_EVENT_DISCONNECTED = 10,
}
