use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// The old and new bytes of a tile, with changes as rare as `rarity` says and steps as small as `mask`.
fn pair(dtype: Dtype, noise: &[(u64, u64, u16)], rarity: u16, mask: u64) -> [Vec<u8>; 2] {
    let width = Element::of(dtype).width;
    let bytes = |value: u64| value.to_le_bytes().into_iter().take(width);
    let moved = |&(old, step, dice): &(u64, u64, u16)| match dice % rarity {
        0 => old.wrapping_add(step & mask).wrapping_sub(mask / 2),
        _ => old,
    };
    [noise.iter().flat_map(|each| bytes(each.0)).collect(), noise.iter().map(moved).flat_map(bytes).collect()]
}

fn dtypes() -> impl Strategy<Value = Dtype> {
    prop::sample::select(Dtype::ALL)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_change_comes_back_and_every_cpu_codes_it_alike(
        dtype in dtypes(),
        noise in prop::collection::vec(any::<(u64, u64, u16)>(), 1..700),
        rarity in prop::sample::select(vec![1, 2, 3, 20, 300]),
        mask in prop::sample::select(vec![1, 3, 0xff, u64::MAX >> 6, u64::MAX]),
    ) {
        let [old, new] = pair(dtype, &noise, rarity, mask);
        let (mut coder, mut payload, element) = (Coder::default(), Vec::new(), Element::of(dtype));
        prop_assert_eq!(coder.encode(dtype, Some(&old), &new, &mut payload), old != new);
        let Some((coding, len)) = by_width!(element.width, encode_with(Simd::NONE, &mut coder, element, &old, &new))
        else {
            return Ok(());
        };
        let body = &payload[..payload.len() - CHECKSUM_BYTES];
        prop_assert!(payload.len() <= new.len() + OVERHEAD);
        prop_assert_eq!((body[0], &body[1..]), (coding, if coding == PLAIN { &new } else { &coder.coded[..len] }));

        let [mut fast, mut plain, mut edited] = [old.clone(), old.clone(), old];
        if coder.decode(dtype, &payload, &mut fast).unwrap() {
            coder.edits(dtype, &fast).write(dtype, &mut edited);
            prop_assert_eq!(&edited, &new);
        }
        by_width!(element.width, decode_with(Simd::NONE, &mut coder, element, body, &mut plain)).unwrap();
        prop_assert_eq!((&fast, &plain), (&new, &new));
    }

    #[test]
    fn damage_behind_a_good_checksum_never_panics(
        dtype in dtypes(),
        noise in prop::collection::vec(any::<(u64, u64, u16)>(), 100..300),
        rarity in 1..9u16,
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 20),
    ) {
        let [old, new] = pair(dtype, &noise, rarity, 7);
        let (mut coder, mut body, element) = (Coder::default(), Vec::new(), Element::of(dtype));
        prop_assume!(coder.encode(dtype, Some(&old), &new, &mut body));
        body.truncate(body.len() - CHECKSUM_BYTES);
        for (place, byte) in damage {
            let mut damaged = body.clone();
            *place.get_mut(&mut damaged) = byte;
            by_width!(element.width, decode(&mut coder, element, &damaged, &mut old.clone()));
            let cut = &body[..place.index(body.len())];
            prop_assert_eq!(by_width!(element.width, decode(&mut coder, element, cut, &mut old.clone())), None);
        }
    }
}
