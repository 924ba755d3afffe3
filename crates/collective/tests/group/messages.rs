use weightplane_collective::{ReduceOp, Transport};
use weightplane_tensor::{Dtype, Tensor};

use crate::support::{on_hosts, on_ranks};

fn filled(byte: u8, len: usize) -> Tensor {
    Tensor::new(Dtype::U8, &[len as u64], vec![byte; len]).unwrap()
}

#[test]
fn tags_are_received_in_any_order_and_each_in_its_own() {
    for (transport, len) in [Transport::Auto, Transport::Tcp]
        .into_iter()
        .flat_map(|each| [(each, 0), (each, 3), (each, 9_000_001)])
    {
        on_hosts("aa", transport, |group| {
            let other = 1 - group.rank();
            let sends = [(1, 7), (2, 7), (3, -8)]
                .map(|(byte, tag)| group.isend(filled(byte, len), other, tag).unwrap());
            group.all_reduce(&mut [0_u8], ReduceOp::Sum).unwrap();
            for (byte, tag) in [(3, -8), (1, 7), (2, 7)] {
                let mut data = vec![0_u8; len];
                assert_eq!(group.recv(&mut data, Some(other), tag).unwrap(), other);
                assert!(data == vec![byte; len]);
            }
            assert!(sends.iter().all(|send| send.wait().unwrap().peer == other));
        });
    }
}

#[test]
fn a_receive_from_any_rank_says_which_even_if_that_has_left() {
    on_hosts("aaba", Transport::Auto, |group| {
        if group.rank() > 0 {
            return group.send(&[group.rank() as u8], 0, 5).unwrap();
        }
        let receives = [(); 3].map(|()| group.irecv(filled(0, 1), None, 5).unwrap());
        let mut sources = receives.map(|receive| {
            let delivered = receive.wait().unwrap();
            assert_eq!(delivered.tensor.bytes().unwrap(), [delivered.peer as u8]);
            delivered.peer
        });
        sources.sort_unstable();
        assert_eq!(sources, [1, 2, 3]);
        assert!(group.recv(&mut [0_u8], None, 5).unwrap_err().to_string().contains("has left"));
    });
}

#[test]
fn a_message_of_another_length_fails_both_ranks() {
    on_ranks(2, |group| {
        let error = if group.rank() == 0 {
            group.send(&[0_f32; 3], 1, 4).and_then(|()| group.barrier()).unwrap_err()
        } else {
            group.recv(&mut [0_f32; 4], Some(0), 4).unwrap_err()
        };
        assert!(
            error.to_string().ends_with("rank 0 sends 3 of float32, and rank 1 expects 4 of float32"),
            "{error}"
        );
    });
}
