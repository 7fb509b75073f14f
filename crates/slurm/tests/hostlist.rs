use std::collections::BTreeSet;

use gpupower_slurm::hostlist::{HostlistError, MAX_NAMES, contains, expand, fold};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn lists_expand_in_the_order_written() {
    for (list, names) in [
        ("", ""),
        ("gpu[08-10,07],login1", "gpu08 gpu09 gpu10 gpu07 login1"),
        ("n[9-10] m,,n9", "n9 n10 m n9"),
        (
            "r[1-2]-[5]n[1-2].ib",
            "r1-5n1.ib r1-5n2.ib r2-5n1.ib r2-5n2.ib",
        ),
    ] {
        assert_eq!(expand(list).unwrap().join(" "), names);
    }
}

#[test]
fn padding_is_part_of_a_name() {
    assert!(contains("n[01-10]", "n01") && contains("n[1-10]", "n10"));
    assert!(!contains("n[01-10]", "n1") && !contains("n[1-10]", "n01"));
    assert!(contains("n[1-12][1-3]", "n121") && !contains("n[1-2]", "n1x"));
    assert_eq!(
        fold(["n10", "n9", "n1", "login", "n9", "m07"]),
        "login,m07,n[1,9-10]"
    );
}

#[test]
fn a_malformed_list_is_refused_and_holds_nothing() {
    for list in [
        "n[1", "n1]", "n[]", "n[2-1]", "n[a]", "n[1-]", "n[[1]]", "n[+1]",
    ] {
        assert!(
            expand(list).unwrap_err().to_string().contains("malformed"),
            "{list}"
        );
        assert!(!contains(list, "n1") && !contains(list, list), "{list}");
    }
}

#[test]
fn limits_refuse_before_the_work() {
    for list in [
        "n[0-999999999999999999]",
        "n[0-999][0-999]",
        &"[0-9]".repeat(200),
    ] {
        assert!(
            expand(list)
                .unwrap_err()
                .to_string()
                .contains("100000 names")
        );
    }
    let long = "n[1-99999]".to_owned() + &"[1]".repeat(5000);
    assert!(
        expand(&long)
            .unwrap_err()
            .to_string()
            .contains("1024 bytes")
    );
    assert!(contains("n[0-999999999999999999]", "n123456789"));
    assert!(!contains(&"[1-111]".repeat(60), &("1".repeat(120) + "x")));
    assert_eq!(expand("n[1-100000]").unwrap().len(), MAX_NAMES);
    assert_eq!(
        expand("n[1-100000],one-more"),
        Err(HostlistError::TooManyNames)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn expand_undoes_fold(names in prop::collection::btree_set("(n|n-|a1b)(0{18})?[019]{0,3}", 0..40)) {
        let list = fold(names.iter().map(String::as_str));
        prop_assert_eq!(&expand(&list).unwrap().into_iter().collect::<BTreeSet<_>>(), &names);
    }

    #[test]
    fn contains_agrees_with_expand(
        list in r"(n(\[0?[0-2](-1?[2-4])?(,[0-9])?\]1?){0,2},){1,3}",
        other in "n[0-2]{0,4}",
    ) {
        let names = expand(&list).unwrap();
        prop_assert!(names.iter().all(|name| contains(&list, name)));
        prop_assert_eq!(contains(&list, &other), names.contains(&other));
    }
}
