//! The API between two devices on loopback.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use softrnic_testkit::{is_asleep, this_thread, wait_until};
use softrnic_verbs::*;

const HANG_TIMEOUT: Duration = Duration::from_secs(20);

struct Host {
    device: Device,
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
}

fn host(qp_type: QpType, options: &DeviceOptions) -> Host {
    let device = Device::open(options).unwrap();
    let (pd, cq) = (device.alloc_pd().unwrap(), device.create_cq(256).unwrap());
    let qp = pd.create_qp(qp_type, &cq, &cq).unwrap();
    Host { device, pd, cq, qp }
}

fn connected(options: &DeviceOptions) -> (Host, Host) {
    let (near, far) = (host(QpType::Rc, options), host(QpType::Rc, &DeviceOptions::default()));
    connect_pair(&near.qp, &far.qp).unwrap();
    (near, far)
}

/// With no ACK timer, so that nothing is sent twice, and what is held back for good never comes.
fn connected_without_a_timer() -> (Host, Host) {
    let [near, far] = [(); 2].map(|()| host(QpType::Rc, &DeviceOptions::default()));
    let mut options = ConnectOptions::default();
    options.timeout = 0;
    near.qp.connect_with(&far.qp.endpoint(), &options).unwrap();
    far.qp.connect_with(&near.qp.endpoint(), &options).unwrap();
    (near, far)
}

fn status(host: &Host) -> Status {
    let mut completions = Vec::new();
    host.cq.wait(&mut completions, 1, HANG_TIMEOUT).unwrap();
    completions[0].status
}

#[test]
fn one_sided_work_under_faults_needs_no_call_from_the_target() {
    let (faults, seed) = ("loss=1%,dup=1%,reorder=1%,corrupt=1%", 5);
    println!("{faults}, seed {seed}");
    let (near, far) = connected(&DeviceOptions::default().faults(faults.parse().unwrap(), seed));
    let bytes: Vec<u8> = (0..1_000_003_u32).map(|index| (index % 251) as u8).collect();
    let [source, copy] =
        [(); 2].map(|()| near.pd.register(bytes.len(), Access::LOCAL_WRITE).unwrap());
    let target = far.pd.register(bytes.len(), Access::all()).unwrap();
    source.write(0, &bytes).unwrap();

    let requests = [
        SendRequest::write(source.sge(..), target.remote()).unsignaled(),
        SendRequest::read(copy.sge(..), target.remote()).unsignaled(),
        SendRequest::fetch_add(source.sge(8..16), target.remote(), 1).fenced().id(3),
    ];
    near.qp.post_send_list(&requests).unwrap();
    assert_eq!(near.cq.wait_one(HANG_TIMEOUT).unwrap().id, 3);
    assert!(copy.to_vec(..).unwrap() == bytes);
    assert_eq!(target.read_u64(0).unwrap(), source.read_u64(8).unwrap() + 1);
    let counters = near.device.counters();
    assert!(counters.retransmits > 0 && counters.drops.get(DropReason::BadIcrc) > 0);
}

/// Long payloads are sent from where they lie, but only from one region in each batch.
#[test]
fn one_batch_gathers_from_several_regions() {
    let (near, far) = connected(&DeviceOptions::default());
    let contents =
        [1, 2].map(|step| Vec::from_iter((0..10_001_u32).map(|index| (index * step % 251) as u8)));
    let [one, other] = contents.each_ref().map(|bytes| {
        let region = near.pd.register(bytes.len(), Access::empty()).unwrap();
        region.write(0, bytes).map(|()| region).unwrap()
    });
    let target = far.pd.register(30_000, Access::all()).unwrap();
    let sges = [one.sge(..), other.sge(..), one.sge(3..9_000)];
    near.qp.post_send(&SendRequest::write(&sges, target.remote())).unwrap();
    let length = near.cq.wait_one(HANG_TIMEOUT).unwrap().length as usize;
    assert!(
        target.to_vec(..length).unwrap()
            == [&contents[0], &contents[1], &contents[0][3..9_000]].concat()
    );
    assert_eq!(far.device.counters().drops.get(DropReason::BadIcrc), 0);
}

#[test]
fn a_long_post_finishes_with_nobody_polling() {
    let (near, far) = connected(&DeviceOptions::default());
    let source = near.pd.register(8 << 20, Access::empty()).unwrap();
    let target = far.pd.register(8 << 20, Access::LOCAL_WRITE).unwrap();
    far.qp.post_recv(&RecvRequest::new(target.sge(..))).unwrap();
    near.cq.request_notify(Notify::Any).unwrap();
    far.cq.request_notify(Notify::Solicited).unwrap();
    near.qp.post_send(&SendRequest::send(source.sge(..)).solicited()).unwrap();
    assert!(far.cq.wait_notification(HANG_TIMEOUT) && near.cq.wait_notification(HANG_TIMEOUT));
    assert_eq!(far.cq.wait_one(Duration::ZERO).unwrap().length, 8 << 20);
}

#[test]
fn two_threads_asleep_on_one_cq_each_get_a_completion() {
    let (near, far) = connected(&DeviceOptions::default());
    let near = Arc::new(near);
    let sleepers = [(); 2].map(|()| {
        let (near, (tell, hear)) = (near.clone(), mpsc::channel());
        let sleeper = std::thread::spawn(move || {
            tell.send(this_thread()).unwrap();
            // One that sleeps through its completion outlasts the test.
            near.cq.wait_one(Duration::from_secs(3600)).unwrap()
        });
        (sleeper, hear.recv().unwrap())
    });
    for finished in 1..=2 {
        wait_until("them to sleep", || {
            sleepers
                .iter()
                .all(|(one, thread)| one.is_finished() || is_asleep(thread))
                .then_some(())
        });
        near.qp.post_send(&SendRequest::write(Data::EMPTY, Remote::default())).unwrap();
        wait_until("one to wake", || {
            (sleepers.iter().filter(|(one, _)| one.is_finished()).count() == finished).then_some(())
        });
    }
    sleepers.into_iter().for_each(|(one, _)| _ = one.join().unwrap());
    assert!(!near.cq.wait_notification(Duration::ZERO), "waiting does not arm the queue");
    drop(far);
}

#[test]
fn a_dropped_region_fails_the_work_that_needs_it() {
    let (near, far) = connected(&DeviceOptions::default());
    let gone = far.pd.register(8, Access::all()).unwrap().remote();
    near.qp.post_send(&SendRequest::write(Data::Inline(b"late"), gone)).unwrap();
    assert_eq!(status(&near), Status::RemoteAccess);
    assert_eq!(far.device.wait_event(HANG_TIMEOUT), Some(Event::AccessError(far.qp.qpn())));

    // No receive is posted, so the SEND is still being retried when its buffer goes.
    let (near, _far) = connected(&DeviceOptions::default());
    let source = near.pd.register(8, Access::empty()).unwrap();
    near.qp.post_send(&SendRequest::send(source.sge(..))).unwrap();
    drop(source);
    assert_eq!(status(&near), Status::LocalProtection);
}

#[test]
fn a_peer_that_is_gone_ends_in_retry_exceeded() {
    let [near, far] = [(); 2].map(|()| host(QpType::Rc, &DeviceOptions::default()));
    let mut options = ConnectOptions::default();
    options.timeout = 8;
    near.qp.connect_with(&far.qp.endpoint(), &options).unwrap();
    drop(far.qp);
    near.qp.post_send(&SendRequest::send(Data::EMPTY).id(7)).unwrap();
    let error = near.cq.wait_one(HANG_TIMEOUT).unwrap_err().to_string();
    assert!(error.contains("work request 7") && error.contains("RETRY_EXC_ERR"), "{error}");
    assert_eq!(near.device.counters().timeouts, 8);
}

#[test]
fn a_datagram_can_be_answered_from_its_header() {
    let [near, far] = [(); 2].map(|()| host(QpType::Ud, &DeviceOptions::default()));
    let [ours, theirs] = [&near, &far].map(|host| {
        host.qp.activate(Qkey(9)).unwrap();
        let region = host.pd.register(8192, Access::LOCAL_WRITE).unwrap();
        host.qp.post_recv(&RecvRequest::new(region.sge(..))).unwrap();
        region
    });
    let there = near.pd.create_ah(Route::to(far.device.port().gid)).unwrap();
    let ping = SendRequest::send(Data::Inline(b"ping"))
        .to(there.destination(far.qp.qpn(), Qkey(9)))
        .unsignaled();
    let mut too_long = ping;
    too_long.data = ours.sge(..4097).into();
    let refused = near.qp.post_send_list(&[ping, too_long]).unwrap_err();
    assert!(matches!((refused.posted, refused.cause), (1, Error::DatagramTooLong { .. })));

    let source_qp = far.cq.wait_one(HANG_TIMEOUT).unwrap().source_qp.unwrap();
    let back = far
        .pd
        .create_ah(Route::reply_to(&theirs.to_vec(..GRH_LEN).unwrap().try_into().unwrap()))
        .unwrap();
    far.qp
        .post_send(
            &SendRequest::send(theirs.sge(GRH_LEN..44)).to(back.destination(source_qp, Qkey(9))),
        )
        .unwrap();
    assert_eq!(near.cq.wait_one(HANG_TIMEOUT).unwrap().length, 44);
    assert_eq!(ours.to_vec(GRH_LEN..44).unwrap(), b"ping");
}

#[test]
fn objects_can_be_dropped_in_any_order_and_the_address_comes_free() {
    let mut options = DeviceOptions::default().addr([127, 77, 0, 1]);
    options.link.kind = LinkKind::Udp;
    options.link.udp_port =
        std::net::UdpSocket::bind("127.77.0.1:0").unwrap().local_addr().unwrap().port();
    let Host { device, pd, cq, qp } = host(QpType::Rc, &options);
    let region = pd.register(1, Access::empty()).unwrap();
    drop((device, pd, cq, region));
    let bind = || std::net::UdpSocket::bind(("127.77.0.1", options.link.udp_port));
    assert!(bind().is_err());
    drop(qp);
    bind().unwrap();
}

#[test]
fn mistakes_are_errors_and_not_panics() {
    let [near, far] = [(); 2].map(|()| host(QpType::Rc, &DeviceOptions::default()));
    let region = near.pd.register(8, Access::empty()).unwrap();
    assert!(matches!(region.write(usize::MAX, &[0]), Err(Error::OutOfBounds { .. })));
    assert!(matches!(region.to_vec(9..), Err(Error::OutOfBounds { .. })));
    assert!(matches!(near.pd.register(usize::MAX, Access::empty()), Err(Error::OutOfMemory(_))));
    assert!(matches!(
        near.pd.create_qp(QpType::Rc, &far.cq, &far.cq),
        Err(Error::Refused(Refusal::NoSuch(_)))
    ));
    assert!(matches!(near.cq.wait_one(Duration::from_millis(1)), Err(Error::Timeout(_))));
    assert!("127.0.0.1/16777216/0/1024".parse::<Endpoint>().is_err());

    let peer: Endpoint = far.qp.endpoint().to_string().parse().unwrap();
    let mut options = ConnectOptions::default();
    options.retry_cnt = 20;
    assert!(near.qp.connect_with(&peer, &options).is_err());
    near.qp.connect(&peer).unwrap();
    assert!(near.qp.connect(&peer).is_err());
    assert_eq!(near.qp.query().unwrap().state, QpState::Rts);
}

fn is_readable(descriptor: BorrowedFd<'_>, patience: Duration) -> bool {
    ppoll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], Some(patience.into()), None).unwrap()
        == 1
}

#[test]
fn a_channel_s_descriptor_wakes_for_a_solicited_receive_and_names_its_queue() {
    let (near, far) = connected(&DeviceOptions::default());
    let channel = far.device.create_channel().unwrap();
    let [idle, busy] = [(); 2].map(|()| far.device.create_cq_on(&channel, 4).unwrap());
    let sender = near.pd.create_qp(QpType::Rc, &near.cq, &near.cq).unwrap();
    let receiver = far.pd.create_qp(QpType::Rc, &idle, &busy).unwrap();
    connect_pair(&sender, &receiver).unwrap();
    receiver.post_recv_list(&[RecvRequest::new(Data::EMPTY); 2]).unwrap();
    [&idle, &busy].iter().for_each(|cq| cq.request_notify(Notify::Solicited).unwrap());

    let before = far.device.clock();
    sender.post_send(&SendRequest::send(Data::EMPTY)).unwrap();
    let stamp = busy.wait_one(HANG_TIMEOUT).unwrap().timestamp;
    assert!((before..=far.device.clock()).contains(&stamp));
    assert!(!is_readable(channel.as_fd(), Duration::ZERO));

    sender.post_send(&SendRequest::send(Data::EMPTY).solicited()).unwrap();
    assert!(is_readable(channel.as_fd(), HANG_TIMEOUT));
    assert_eq!(channel.wait(Duration::ZERO), Some(busy.id()));
    assert!(!is_readable(channel.as_fd(), Duration::ZERO));
}

#[test]
fn the_event_descriptor_is_readable_while_an_event_waits() {
    let (near, _far) = connected(&DeviceOptions::default());
    assert!(!is_readable(near.device.event_descriptor(), Duration::ZERO));
    near.qp.modify(&QpAttributes::new(QpState::Sqd)).unwrap();
    assert!(is_readable(near.device.event_descriptor(), HANG_TIMEOUT));
    assert_eq!(near.device.wait_event(Duration::ZERO), Some(Event::Drained(near.qp.qpn())));
    assert!(!is_readable(near.device.event_descriptor(), Duration::ZERO));
}

#[test]
fn a_region_moves_to_another_domain_and_address_and_takes_its_windows_with_it_when_dropped() {
    let (near, far) = connected(&DeviceOptions::default());
    let mut region = far.device.alloc_pd().unwrap().register_at(0, 8, Access::empty()).unwrap();
    assert_eq!(region.remote().address, 0);
    region.reregister(&far.pd, 0x1001, Access::LOCAL_WRITE | Access::MW_BIND).unwrap();
    let mut window = far.pd.alloc_window(WindowType::One).unwrap();
    let bind = window.next_bind(&region, 3.., Access::REMOTE_WRITE);
    far.qp.post_send(&SendRequest::bind(bind)).unwrap();
    assert_eq!((status(&far), bind.remote().address), (Status::Success, 0x1004));

    let write = SendRequest::write(Data::Inline(b"hello"), bind.remote());
    near.qp.post_send(&write).unwrap();
    assert_eq!(status(&near), Status::Success);
    assert_eq!(region.to_vec(..).unwrap(), b"\0\0\0hello");
    drop(region);
    near.qp.post_send(&write).unwrap();
    assert_eq!(status(&near), Status::RemoteAccess);
}

#[test]
fn what_cannot_be_multicast_is_refused_with_its_reason() {
    let [ud, rc] = [QpType::Ud, QpType::Rc].map(|kind| host(kind, &DeviceOptions::default()));
    let [group, of_ipv6] = ["239.1.1.1", "ff15::1"].map(|text| text.parse::<Gid>().unwrap());
    ud.qp.activate(Qkey(1)).unwrap();
    let handle = ud.pd.create_ah(Route::to(group)).unwrap();
    let to_one = SendRequest::send(Data::EMPTY).to(handle.destination(ud.qp.qpn(), Qkey(1)));
    for (outcome, reason) in [
        (rc.qp.attach(group), "only a UD QP"),
        (rc.qp.connect(&Endpoint { gid: group, ..rc.qp.endpoint() }), "give a unicast address"),
        (ud.qp.attach(ud.device.gids()[1]), "give a multicast address"),
        (ud.qp.attach(of_ipv6), "of the same IP version"),
        (ud.qp.detach(group), "not attached"),
        (ud.qp.post_send(&to_one), "0xffffff goes with a multicast address"),
    ] {
        let refusal = outcome.unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_connection_takes_the_callers_partition_and_class_and_the_smaller_mtu() {
    let [mut small, mut large] =
        [Mtu::B512, Mtu::B4096].map(|mtu| DeviceOptions::default().mtu(mtu));
    (large.pkeys, small.pkeys) =
        (vec![Pkey::DEFAULT, Pkey(0x0007)], vec![Pkey::DEFAULT, Pkey(0x8001), Pkey(0x8007)]);
    let (near, far) = (host(QpType::Rc, &large), host(QpType::Rc, &small));
    assert_eq!(far.device.pkeys(), small.pkeys);
    near.qp.modify(&QpAttributes::new(QpState::Init).pkey_index(1).access(Access::all())).unwrap();
    let (listener, mut options) =
        (far.device.listen(QpType::Rc, 0, 1).unwrap(), CmOptions::default());
    (options.traffic_class, options.service_level) = (0x68, 3);
    let _connections = std::thread::scope(|scope| {
        let accepted = scope.spawn(|| {
            listener.next_request(HANG_TIMEOUT).unwrap().accept(&far.qp, &CmOptions::default())
        });
        let address = (far.device.port().gid.ip(), listener.port()).into();
        [near.qp.connect_to(address, &options).unwrap(), accepted.join().unwrap().unwrap()]
    });
    for (host, index) in [(&near, 1), (&far, 2)] {
        let QpAttributes { pkey_index, path_mtu, route, .. } = host.qp.query().unwrap();
        assert_eq!((pkey_index, path_mtu), (Some(index), Some(Mtu::B512)));
        assert_eq!(route.map(|route| (route.traffic_class, route.service_level)), Some((0x68, 3)));
        host.qp.post_send(&SendRequest::write(Data::EMPTY, Remote::default())).unwrap();
        assert_eq!(status(host), Status::Success);
    }
}

#[test]
fn the_partition_table_and_the_events_that_wait_have_their_limits() {
    let open = |entries| {
        let mut options = DeviceOptions::default();
        options.pkeys = vec![options.pkeys[0]; entries];
        Device::open(&options)
    };
    assert!(open(129).err().unwrap().to_string().contains("from 1 to 128 entries"));
    let device = open(128).unwrap();
    let pd = device.alloc_pd().unwrap();
    for _ in 0..5000 {
        let cq = device.create_cq(1).unwrap();
        let qp = pd.create_qp(QpType::Rc, &cq, &cq).unwrap();
        qp.modify(&QpAttributes::new(QpState::Error)).unwrap();
        (0..2).for_each(|_| qp.post_recv(&RecvRequest::new(Data::EMPTY)).unwrap());
    }
    assert_eq!(std::iter::from_fn(|| device.wait_event(Duration::ZERO)).count(), 4096);
}

#[test]
fn posts_that_wait_for_company_leave_though_the_program_calls_no_more() {
    let (near, far) = connected_without_a_timer();
    let target = far.pd.register(8, Access::all()).unwrap();
    for last in (10..=200_u64).step_by(10) {
        // From here on the device counts on being polled.
        near.cq.poll(&mut Vec::new(), usize::MAX).unwrap();
        for word in (last - 9..=last).map(u64::to_ne_bytes) {
            near.qp.post_send(&SendRequest::write(Data::Inline(&word), target.remote())).unwrap();
        }
        wait_until("the last word", || (target.read_u64(0).unwrap() == last).then_some(()));
    }
    assert_eq!(near.device.counters().timeouts, 0);
}

#[test]
fn an_ack_that_waits_for_an_answer_leaves_though_none_comes() {
    for is_closed in [false, true].repeat(10) {
        let (near, far) = connected_without_a_timer();
        let (receive, send) = (RecvRequest::new(Data::EMPTY), SendRequest::send(Data::EMPTY));
        [&near, &far].iter().for_each(|end| end.qp.post_recv_list(&[receive; 11]).unwrap());
        for (from, to) in [(&near, &far), (&far, &near)].repeat(10) {
            from.qp.post_send(&send.unsignaled()).unwrap();
            assert_eq!(status(to), Status::Success);
        }
        near.qp.post_send(&send).unwrap();
        assert_eq!(status(&far), Status::Success);
        let _idle = (!is_closed).then_some(far);
        assert_eq!((status(&near), near.device.counters().timeouts), (Status::Success, 0));
    }
}

#[test]
fn the_device_goes_on_while_the_program_works_through_a_backlog() {
    const BACKLOG: usize = 60;
    let (near, far) = connected_without_a_timer();
    let target = far.pd.register(8, Access::all()).unwrap();
    let write = |word: u64| {
        near.qp
            .post_send(&SendRequest::write(Data::Inline(&word.to_ne_bytes()), target.remote()))
            .unwrap()
    };
    (0..BACKLOG).for_each(|_| write(0));
    wait_until("the backlog", || (near.qp.status().unwrap().sends == 0).then_some(()));
    let take_one = || near.cq.poll(&mut Vec::new(), 1).unwrap();
    take_one();
    (1..=3).for_each(write);
    // This is the program at work. Only a shorter time would change the outcome.
    std::thread::sleep(Duration::from_micros(200));
    take_one();
    assert_eq!(near.device.counters().packets_sent, BACKLOG as u64 + 3);
}
