//! A key-value GET by RDMA READ. The server publishes a hash table and then does nothing at all:
//! the client works out where a key's bucket is, and reads it.

use std::time::Duration;

use softrnic::*;

const BUCKETS: usize = 64;
/// A bucket holds `key=value`, padded with zeros.
const BUCKET_LEN: usize = 64;

/// The buckets that `key` may be in, in the order to try them.
fn probes(key: &str) -> impl Iterator<Item = usize> {
    let hash = key.bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % BUCKETS);
    (0..BUCKETS).map(move |step| (hash + step) % BUCKETS * BUCKET_LEN)
}

fn put(table: &MemoryRegion, key: &str, value: &str) -> Result<(), Error> {
    for offset in probes(key) {
        if table.read_u64(offset)? == 0 {
            return table.write(offset, format!("{key}={value}").as_bytes());
        }
    }
    panic!("the table is full");
}

struct Client {
    qp: QueuePair,
    cq: CompletionQueue,
    bucket: MemoryRegion,
    table: Remote,
}

impl Client {
    fn get(&self, key: &str) -> Result<Option<String>, Error> {
        for offset in probes(key) {
            self.qp.post_send(&SendRequest::read(
                self.bucket.sge(..),
                self.table.offset(offset as u64),
            ))?;
            self.cq.wait_one(Duration::from_secs(5))?;
            let bucket = self.bucket.to_vec(..)?;
            match String::from_utf8_lossy(&bucket).trim_end_matches('\0').split_once('=') {
                Some((found, value)) if found == key => return Ok(Some(value.into())),
                Some(_) => continue,
                None => break,
            }
        }
        Ok(None)
    }
}

fn main() -> Result<(), Error> {
    let server = Device::open(&device_options_from_args())?;
    let (server_pd, server_cq) = (server.alloc_pd()?, server.create_cq(1)?);
    let server_qp = server_pd.create_qp(QpType::Rc, &server_cq, &server_cq)?;
    let table = server_pd.register(BUCKETS * BUCKET_LEN, Access::REMOTE_READ)?;
    put(&table, "port", "4791")?;
    put(&table, "ethertype", "0x8915")?;

    let device = Device::open(&device_options_from_args())?;
    let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
    let qp = pd.create_qp(QpType::Rc, &cq, &cq)?;
    connect_pair(&qp, &server_qp)?;
    let client = Client {
        qp,
        cq,
        bucket: pd.register(BUCKET_LEN, Access::LOCAL_WRITE)?,
        table: table.remote(),
    };

    for (key, expected) in [("port", Some("4791")), ("ethertype", Some("0x8915")), ("lid", None)] {
        let value = client.get(key)?;
        assert_eq!(value.as_deref(), expected);
        println!("GET {key}: {value:?}");
    }
    Ok(())
}
