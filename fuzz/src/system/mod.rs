//! The whole system on a seed: connections, work, weather, resets and deregistrations. Then the
//! network heals, and everything has to work.

mod model;

use std::collections::BTreeMap;
use std::time::Duration;

use arbitrary::Unstructured;
use fastrand::Rng;
use softrnic_packet::Pause;
use softrnic_qp::{QpState, QpType, Time};

use self::model::Model;
use crate::rig::{Parcel, Rig, Setup, Terms};

/// Far more than any run needs to come to rest.
const MOST_STEPS: usize = 200_000;

/// The chance of each, for a packet or a step.
#[derive(Clone, Copy, Default)]
struct Weather {
    loss: f64,
    duplication: f64,
    reordering: f64,
    marking: f64,
    pause: f64,
    reset: f64,
    deregistration: f64,
}

impl Weather {
    /// Each is absent from half of the mixes, so that none hides behind another.
    fn random(random: &mut Rng) -> Self {
        let [loss, duplication, reordering, marking, pause, reset, deregistration] =
            [0.25, 0.2, 0.2, 0.5, 0.05, 0.02, 0.02]
                .map(|worst| if random.bool() { 0.0 } else { random.f64() * worst });
        Self { loss, duplication, reordering, marking, pause, reset, deregistration }
    }
}

struct System {
    rig: Rig,
    model: Model,
    pairs: usize,
    weather: Weather,
    random: Rng,
    /// By arrival, and then in the order of sending.
    in_flight: BTreeMap<(Time, u64), Parcel>,
    sent: u64,
}

/// Panics if the engine and the model disagree. Returns how many messages have arrived.
pub fn simulate(seed: u64) -> usize {
    let mut system = System::new(Rng::with_seed(seed));
    for _ in 0..system.random.usize(..300) {
        system.disturb();
        system.step();
    }
    system.weather = Weather::default();
    system.come_to_rest();
    for pair in (0..system.pairs).filter(|&pair| !system.is_sound(pair)).collect::<Vec<_>>() {
        system.connect(pair);
    }
    system.model.demand_success();
    for pair in 0..system.pairs {
        for side in [0, 1, 0, 1] {
            system.model.post(&mut system.rig, pair, side, &mut system.random);
        }
    }
    system.come_to_rest();
    let arrived = system.model.finish(&system.rig);
    system.rig.finish();
    arrived
}

impl System {
    fn new(mut random: Rng) -> Self {
        let setup: Setup = Unstructured::new(&random.u32(..).to_le_bytes()).arbitrary().unwrap();
        let mut rig = Rig::new(setup);
        let pairs = random.usize(1..=4);
        for _ in 0..pairs {
            let types = [QpType::Rc, QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud];
            let qp_type = random.choice(types).unwrap();
            let has_srq = random.u8(..4) == 0;
            rig.nodes.iter_mut().for_each(|node| node.create_pair(qp_type, 0, has_srq));
        }
        let model = Model::new(setup.mtu(), pairs);
        let weather = Weather::random(&mut random);
        let mut system =
            Self { rig, model, pairs, weather, random, in_flight: BTreeMap::new(), sent: 0 };
        (0..pairs).for_each(|pair| system.connect(pair));
        system.rig.is_confusing = false;
        system
    }

    fn connect(&mut self, pair: usize) {
        let terms = Terms {
            withheld: 0,
            rd_atomic: self.random.u8(..),
            timeout: self.random.u8(..),
            retry_cnt: self.random.u8(1..8),
            rnr_retry: 7,
        };
        self.model.hear(&mut self.rig);
        self.rig.confuse();
        self.rig.connect(pair, terms);
        self.model.start_afresh(&mut self.rig, pair, &mut self.random);
    }

    fn is_sound(&self, pair: usize) -> bool {
        self.rig.nodes.iter().all(|node| node.state(pair) == QpState::Rts)
            && self.model.has_its_regions(pair)
    }

    /// What the programs, and the weather, do between two steps.
    fn disturb(&mut self) {
        let (pair, side) = (self.random.usize(..self.pairs), self.random.usize(..2));
        let Weather { pause, reset, deregistration, .. } = self.weather;
        let [posts, receives, pauses, resets, deregisters] =
            [0.4, 0.3, pause, reset, deregistration].map(|chance| self.random.f64() < chance);
        if posts {
            self.model.post(&mut self.rig, pair, side, &mut self.random);
        }
        if receives {
            self.model.offer_receive(&mut self.rig, pair, side);
        }
        if pauses {
            self.rig.nodes[side]
                .engine
                .handle_pause(self.rig.now, Pause::Link { quanta: self.random.u16(..) });
        }
        if resets {
            self.connect(pair);
        }
        if deregisters {
            self.model.deregister(&mut self.rig, pair, side);
        }
    }

    fn launch(&mut self, mut parcel: Parcel) {
        let Weather { loss, duplication, reordering, marking, .. } = self.weather;
        if self.random.f64() < marking {
            parcel.traffic_class |= 3;
        }
        let survives = self.random.f64() >= loss;
        let is_doubled = self.random.f64() < duplication;
        for _ in 0..usize::from(survives) + usize::from(is_doubled) {
            // Up to twice the shortest ACK timeout, so that old packets meet their retransmissions.
            let late = if self.random.f64() < reordering { self.random.u64(..2000) } else { 0 };
            self.sent += 1;
            self.in_flight.insert(
                (self.rig.now + Duration::from_micros(5 + late), self.sent),
                parcel.clone(),
            );
        }
    }

    /// Transmits, and jumps to the next arrival or timer. Returns false if there is none.
    fn step(&mut self) -> bool {
        for side in 0..2 {
            for parcel in self.rig.transmit(side, self.random.usize(1..20)) {
                self.launch(parcel);
            }
        }
        self.model.hear(&mut self.rig);
        let soon = self
            .rig
            .nodes
            .iter()
            .any(|node| node.engine.has_packets())
            .then(|| self.rig.now + Duration::from_micros(1));
        let arrival = self.in_flight.keys().next().map(|&(time, _)| time);
        let Some(next) = [soon, arrival, self.rig.next_deadline()].into_iter().flatten().min()
        else {
            return false;
        };
        self.rig.wait(next.since(self.rig.now));
        self.model.hear(&mut self.rig);
        while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= next) {
            self.rig.deliver(&entry.remove());
            self.model.hear(&mut self.rig);
        }
        true
    }

    fn come_to_rest(&mut self) {
        let has_rested = (0..MOST_STEPS).any(|_| {
            self.model.keep_receives_posted(&mut self.rig);
            !self.step()
        });
        assert!(has_rested, "it never comes to rest");
        self.model.assert_nothing_is_outstanding();
    }
}

#[cfg(test)]
mod tests {
    /// `SOFTRNIC_TEST_SEED` starts the seeds elsewhere, and `SOFTRNIC_SIMULATIONS` says how many.
    #[test]
    fn the_engine_agrees_with_the_model_and_recovers() {
        let number =
            |name, usual| std::env::var(name).map_or(usual, |text| text.parse::<u64>().unwrap());
        let (first, count) =
            (number("SOFTRNIC_TEST_SEED", 0), number("SOFTRNIC_SIMULATIONS", 3000));
        let run = |seed| {
            std::panic::catch_unwind(|| super::simulate(seed))
                .unwrap_or_else(|_| panic!("SOFTRNIC_TEST_SEED={seed}"))
        };
        let arrived: usize = (first..first + count).map(run).sum();
        println!("{arrived} messages have arrived, on the {count} seeds from {first}");
        assert!(arrived as u64 >= 4 * count);
    }
}
