//! A client finds its server by address and port, through the connection manager. Both use one
//! address, as two processes could.

use std::net::SocketAddr;
use std::time::Duration;

use softrnic::{
    Access, CmOptions, Data, Device, Error, Listener, QpType, RecvRequest, SendRequest,
    device_options_from_args,
};

const TIMEOUT: Duration = Duration::from_secs(5);

fn main() -> Result<(), Error> {
    let server = Device::open(&device_options_from_args())?;
    let listener = server.listen(QpType::Rc, 0, 16)?;
    let address = SocketAddr::new(server.port().gid.ip(), listener.port());
    let serving = std::thread::spawn(move || serve(&server, &listener));

    call(&Device::open(&device_options_from_args().addr(address.ip()))?, address)?;
    serving.join().expect("the server does not panic")
}

fn serve(device: &Device, listener: &Listener) -> Result<(), Error> {
    let request = listener.next_request(TIMEOUT).ok_or(Error::Timeout(TIMEOUT))?;
    let name = String::from_utf8_lossy(&request.peer().private_data).replace('\0', "");
    println!("{name} calls from {}", request.peer().address);

    let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
    let (qp, buffer) =
        (pd.create_qp(QpType::Rc, &cq, &cq)?, pd.register(256, Access::LOCAL_WRITE)?);
    // The client may send as soon as it is accepted, so the receive goes first.
    qp.prepare()?;
    qp.post_recv(&RecvRequest::new(buffer.sge(..)))?;
    let connection = request.accept(&qp, &CmOptions::default())?;

    let length = cq.wait_one(TIMEOUT)?.length as usize;
    qp.post_send(&SendRequest::send(buffer.sge(..length)).unsignaled())?;
    connection.wait_disconnected(TIMEOUT).then_some(()).ok_or(Error::Timeout(TIMEOUT))
}

fn call(device: &Device, server: SocketAddr) -> Result<(), Error> {
    let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
    let (qp, buffer) =
        (pd.create_qp(QpType::Rc, &cq, &cq)?, pd.register(256, Access::LOCAL_WRITE)?);
    let connection = qp.connect_to(server, &CmOptions::with_private_data(b"the client"))?;

    qp.post_recv(&RecvRequest::new(buffer.sge(..)))?;
    qp.post_send(&SendRequest::send(Data::Inline(b"hello")).unsignaled())?;
    let echo = buffer.to_vec(..cq.wait_one(TIMEOUT)?.length as usize)?;
    assert_eq!(echo, b"hello");
    println!("{server} answers \"{}\"", echo.escape_ascii());
    connection.disconnect();
    Ok(())
}
