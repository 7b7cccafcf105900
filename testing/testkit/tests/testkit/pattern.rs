use proptest::prelude::*;
use te_testkit::{check_pattern, pattern};

fn stream(seed: u64, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    pattern(seed, offset, &mut bytes);
    bytes
}

proptest! {
    #[test]
    fn a_piece_matches_its_place_in_the_whole(
        seed: u64, offset in 0..1u64 << 50, skip in 0..40usize, len in 0..40usize,
    ) {
        let whole = stream(seed, offset, 80);
        prop_assert_eq!(stream(seed, offset + skip as u64, len), &whole[skip..][..len]);
    }

    #[test]
    fn the_checker_finds_any_changed_byte(seed: u64, offset in 0..100u64, index in 0..9000usize) {
        let mut bytes = stream(seed, offset, 9000);
        prop_assert_eq!(check_pattern(seed, offset, &bytes), Ok(()));
        bytes[index] ^= 1;
        prop_assert_eq!(check_pattern(seed, offset, &bytes).unwrap_err().index, index);
    }

    #[test]
    fn neighbouring_seeds_and_offsets_differ(seed in 0..100u64, shift in 1..5000u64) {
        let bytes = stream(seed, 0, 16);
        prop_assert!(check_pattern(seed + 1, 0, &bytes).is_err());
        prop_assert!(check_pattern(seed, shift, &bytes).is_err());
        prop_assert!(check_pattern(seed, 0, &[0; 16]).is_err());
    }
}
