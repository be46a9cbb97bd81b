//! Shortest paths, and ECMP's choice among them.

use std::collections::{HashMap, VecDeque};

use crate::frame::Frame;
use crate::topology::{Node, Topology, peer};

/// A frame leaves its host with a TTL of 64.
const MOST_HOPS: u8 = 62;

pub(crate) struct Routes {
    /// For each host, its neighbour, and that one's port towards it.
    edges: Vec<(Node, usize)>,
    /// From each switch to each other, an index into `choices`, of which the first is empty.
    table: Vec<u32>,
    choices: Vec<Vec<usize>>,
    switches: usize,
    salt: u64,
}

impl Routes {
    pub(crate) fn new(topology: &Topology, salt: u64) -> Self {
        let edges = (0..topology.hosts()).map(|host| peer(topology.port_of_host(host)));
        let switches = topology.switches.len();
        let edges = edges.map(|port| (topology.owner(port), port)).collect();
        let mut all = Self {
            edges,
            table: vec![0; switches * switches],
            choices: vec![Vec::new()],
            switches,
            salt,
        };
        let neighbours = Vec::from_iter((0..switches).map(|switch| neighbours(topology, switch)));
        let mut known = HashMap::from([(Vec::new(), 0)]);
        for goal in 0..switches {
            let distances = distances(&neighbours, goal);
            for (switch, neighbours) in neighbours.iter().enumerate() {
                let nearer = neighbours.iter().filter(|&&(_, next)| {
                    distances[next] < distances[switch] && distances[switch] <= MOST_HOPS
                });
                let ports = Vec::from_iter(nearer.map(|&(port, _)| port));
                all.table[switch * switches + goal] =
                    *known.entry(ports).or_insert_with_key(|ports| {
                        all.choices.push(ports.clone());
                        all.choices.len() as u32 - 1
                    });
            }
        }
        all
    }

    fn towards(&self, switch: usize, goal: usize) -> &[usize] {
        &self.choices[self.table[switch * self.switches + goal] as usize]
    }

    pub(crate) fn joins(&self, from: usize, to: usize) -> bool {
        match (self.edges[from].0, self.edges[to].0) {
            (Node::Switch(start), Node::Switch(goal)) => {
                start == goal || !self.towards(start, goal).is_empty()
            }
            (neighbour, _) => neighbour == Node::Host(to),
        }
    }

    /// The port by which a frame leaves. Flows are only made between hosts that are joined.
    pub(crate) fn egress(&self, switch: usize, frame: &Frame) -> usize {
        match self.edges[frame.destination_host()] {
            (Node::Switch(goal), _) if goal != switch => {
                let ports = self.towards(switch, goal);
                // Each switch hashes in its own way, or all would split flows alike.
                let stir = |state: u64, word: u32| {
                    fastrand::Rng::with_seed(state ^ u64::from(word)).u64(..)
                };
                let hash = frame.flow().into_iter().fold(self.salt ^ (switch as u64) << 32, stir);
                ports[(hash as u32 % ports.len() as u32) as usize]
            }
            (_, port) => port,
        }
    }
}

/// Each with the port that leads to it.
fn neighbours(topology: &Topology, switch: usize) -> Vec<(usize, usize)> {
    let neighbour = |&port: &usize| match topology.owner(peer(port)) {
        Node::Switch(next) => Some((port, next)),
        Node::Host(_) => None,
    };
    topology.switches[switch].ports.iter().filter_map(neighbour).collect()
}

fn distances(neighbours: &[Vec<(usize, usize)>], goal: usize) -> Vec<u8> {
    let (mut distances, mut frontier) = (vec![u8::MAX; neighbours.len()], VecDeque::from([goal]));
    distances[goal] = 0;
    while let Some(switch) = frontier.pop_front().filter(|&switch| distances[switch] < MOST_HOPS) {
        for &(_, next) in &neighbours[switch] {
            if distances[next] == u8::MAX {
                distances[next] = distances[switch] + 1;
                frontier.push_back(next);
            }
        }
    }
    distances
}
