//! What is being built: an opcode, or a CM message.

use softrnic_packet::{Gid, Opcode, Operation, Position, Service, cm};

use super::CraftError;
use super::draft::Draft;
use crate::layout::{self, Header, MESSAGES};
use crate::words::{opcode_name, parse_number};

#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) opcode: Opcode,
    /// A CM message's attribute and name.
    pub(crate) message: Option<(u16, &'static str)>,
}

impl Kind {
    /// A name without a service is RC's.
    pub(crate) fn parse(text: &str) -> Result<Self, CraftError> {
        let name = opcode_name(text);
        if let Some(message) =
            MESSAGES.iter().find(|message| name.strip_prefix("CM_") == Some(message.header.name))
        {
            let opcode = Opcode::new(Service::Ud, Operation::SendOnly);
            return Ok(Self { opcode, message: Some((message.attribute, message.header.name)) });
        }
        let number = parse_number(text);
        let names = [format!("RC_{name}"), name];
        (0..=u8::MAX)
            .find(|&code| {
                number == Some(code.into())
                    || names.contains(&Opcode(code).to_string().to_ascii_uppercase())
            })
            .map(|code| Self { opcode: Opcode(code), message: None })
            .ok_or_else(|| CraftError::Opcode(text.chars().take(60).collect()))
    }

    pub(crate) fn headers(self) -> Vec<&'static Header> {
        let mut headers = vec![&layout::BTH];
        headers.extend(layout::extensions(self.opcode));
        if let Some((_, name)) = self.message {
            headers.extend(layout::message_headers(name, true));
        }
        headers
    }

    /// A length that makes the packet legal, at an MTU of 1024.
    pub(super) fn usual_payload_len(self) -> usize {
        match self.opcode.split().map(|(_, operation)| operation) {
            Some(Operation::AtomicWrite) => 8,
            Some(operation) if operation.position() != Position::Only => 1024,
            _ => 0,
        }
    }

    /// Makes a CM message what rdma_cm would send to port 7471.
    pub(super) fn set_management(self, draft: &mut Draft, [source, destination]: [Gid; 2]) {
        let Some((attribute, name)) = self.message else { return };
        let port_space = if name.starts_with("SIDR") { 0x0111 } else { 0x0106 };
        draft.set(&[
            ("dest_qp", cm::QPN.get().into()),
            ("src_qp", cm::QPN.get().into()),
            ("qkey", cm::QKEY.0.into()),
            ("mad_version", 1),
            ("mad_class", 7),
            ("mad_class_version", 2),
            ("mad_method", 3),
            ("mad_attribute", attribute.into()),
            ("cm_service_id", port_space << 16 | 7471),
            ("cm_qp", 0x11),
            ("cm_pkey", 0xffff),
            ("cm_mtu_code", 3),
            ("cm_ip_version", if source.is_ipv4() { 4 } else { 6 }),
        ]);
        draft.set_address("cm_local_gid", source);
        draft.set_address("cm_src", source);
        draft.set_address("cm_remote_gid", destination);
        draft.set_address("cm_dst", destination);
    }
}
