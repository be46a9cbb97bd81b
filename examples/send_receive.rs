//! One message over a reliable connection, between two devices on loopback.

use std::time::Duration;

use softrnic::{
    Access, Device, Error, QpType, RecvRequest, SendRequest, connect_pair, device_options_from_args,
};

const TIMEOUT: Duration = Duration::from_secs(5);

fn main() -> Result<(), Error> {
    let sender = Device::open(&device_options_from_args())?;
    let (send_pd, send_cq) = (sender.alloc_pd()?, sender.create_cq(16)?);
    let send_qp = send_pd.create_qp(QpType::Rc, &send_cq, &send_cq)?;

    let receiver = Device::open(&device_options_from_args())?;
    let (recv_pd, recv_cq) = (receiver.alloc_pd()?, receiver.create_cq(16)?);
    let recv_qp = recv_pd.create_qp(QpType::Rc, &recv_cq, &recv_cq)?;

    connect_pair(&send_qp, &recv_qp)?;

    // A SEND needs a posted receive to land in.
    let inbox = recv_pd.register(4096, Access::LOCAL_WRITE)?;
    recv_qp.post_recv(&RecvRequest::new(inbox.sge(..)))?;

    let text = b"hello over RoCEv2";
    let outbox = send_pd.register(text.len(), Access::empty())?;
    outbox.write(0, text)?;
    send_qp.post_send(&SendRequest::send(outbox.sge(..)))?;
    send_cq.wait_one(TIMEOUT)?;

    let message = inbox.to_vec(..recv_cq.wait_one(TIMEOUT)?.length as usize)?;
    assert_eq!(message, text);
    println!(
        "{} received \"{}\" from {}",
        receiver.port().gid,
        message.escape_ascii(),
        sender.port().gid
    );
    Ok(())
}
