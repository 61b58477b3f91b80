//! Both ends prove that they hold the job's key, in three messages of fixed size.
//!
//! A proof covers the job, the role, the port and both nonces, so it cannot be replayed,
//! reflected, or relayed from a port that a stranger holds.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::key::{Key, KeyName};

/// Changes whenever `job::protocol` does.
const MAGIC: [u8; 16] = *b"ddpl control v9\n";

pub type Block = [u8; 32];
pub type Greeting = [u8; 96];
/// The follower's nonce, then its proof.
pub type Answer = [u8; 64];
/// The answer of a follower that gives up for want of the key.
pub const NO_KEY: Answer = [b'?'; 64];

#[derive(Clone, Copy)]
pub enum Prover {
    Leader,
    Follower,
}

pub fn greeting(identity: &Block, key_name: &KeyName, nonce: &Block) -> Greeting {
    let mut greeting = [0; 96];
    greeting.copy_from_slice(&[&MAGIC[..], identity, key_name, nonce].concat());
    greeting
}

/// The key's name and the leader's nonce, if the greeting is for this job.
pub fn read_greeting(greeting: &Greeting, identity: &Block) -> Option<(KeyName, Block)> {
    let (name, nonce) =
        greeting.strip_prefix(&MAGIC)?.strip_prefix(identity)?.split_first_chunk()?;
    Some((*name, nonce.try_into().ok()?))
}

pub struct Transcript<'a> {
    pub key: &'a Key,
    pub identity: &'a Block,
    pub port: u16,
    pub leader_nonce: &'a [u8],
    pub follower_nonce: &'a [u8],
}

impl Transcript<'_> {
    fn mac(&self, role: Prover) -> Hmac<Sha256> {
        let parts: [&[u8]; 6] = [
            &MAGIC,
            &[role as u8],
            self.identity,
            &self.port.to_be_bytes(),
            self.leader_nonce,
            self.follower_nonce,
        ];
        parts.into_iter().fold(Hmac::<Sha256>::new(&self.key.0.into()), Mac::chain_update)
    }

    pub fn proof(&self, role: Prover) -> Block {
        self.mac(role).finalize().into_bytes().into()
    }

    pub fn is_proof(&self, role: Prover, proof: &[u8]) -> bool {
        self.mac(role).verify_slice(proof).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_is_good_for_one_key_job_role_port_and_exchange() {
        let genuine = Transcript {
            key: &Key([1; 64]),
            identity: &[2; 32],
            port: 3,
            leader_nonce: &[4; 32],
            follower_nonce: &[5; 32],
        };
        let proof = genuine.proof(Prover::Follower);
        assert!(genuine.is_proof(Prover::Follower, &proof));
        assert!(!genuine.is_proof(Prover::Leader, &proof));
        for other in [
            Transcript { key: &Key([0; 64]), ..genuine },
            Transcript { identity: &[0; 32], ..genuine },
            Transcript { port: 0, ..genuine },
            Transcript { leader_nonce: &[0; 32], ..genuine },
            Transcript { follower_nonce: &[0; 32], ..genuine },
        ] {
            assert!(!other.is_proof(Prover::Follower, &proof));
        }
    }
}
