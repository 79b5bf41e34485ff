//! The handshake suite under the models of real KMEs.

use super::*;

#[test]
fn each_model_serves_each_api_flow_and_kind_of_group() {
    let ways = [
        (Api::Etsi014, "server"),
        (Api::Etsi014, "client"),
        (Api::Etsi004, "client"),
        (Api::Etsi004Tcp, "client"),
    ];
    for profile in MODELS {
        for (api, flow) in ways {
            let lab = Lab::new(Spec::default().profile(profile).api(api).without_delays());
            let bob = lab
                .host("bob")
                .without_pool()
                .groups(&format!("{TRIPLE}:{PAPER}"));
            let (alice, server) = (lab.host("alice").flow(flow), serve(&bob));
            for group in [PAPER, TRIPLE] {
                fetch(&alice.clone().groups(group), &server).succeeded();
            }

            let mut ids = lab.key_ids();
            ids.sort();
            assert_eq!(lab.keys(), (2, 2), "{profile} {api:?} {flow}");
            assert_eq!([alice.used_keys(), bob.used_keys()], [ids.clone(), ids]);
            assert!(keys_have_256_bits(&lab));
            await_closed_streams(&lab);
        }
    }
}

fn keys_have_256_bits(lab: &Lab) -> bool {
    lab.key_ids()
        .iter()
        .all(|id| lab.key(id).unwrap().len() == 32)
}

#[test]
fn a_pool_fills_under_each_model_and_each_kind_of_batch_limit() {
    let standard = [
        Fault::WrongLimits,
        Fault::ZeroLimits,
        Fault::NoStatus,
        Fault::GetOnly,
    ];
    let models =
        MODELS.map(|profile| lab_with(Spec::default().profile(profile).without_delays(), &[]));
    for lab in models
        .into_iter()
        .chain(standard.map(|fault| lab_with(Spec::default(), &[fault])))
    {
        let (alice, bob) = (
            lab.host("alice").groups(TRIPLE),
            lab.host("bob").groups(TRIPLE),
        );
        let server = serve(&bob);
        let mut handshakes = 0;
        until("the server has drawn ahead", || {
            fetch(&alice, &server).succeeded();
            handshakes += 1;
            handshakes >= 6 && lab.keys().0 > handshakes
        });
        assert_eq!(alice.used_keys(), bob.used_keys());
        assert!(!server.text().contains("error"), "{}", server.text());
    }
}

#[test]
fn each_model_s_way_to_say_empty_unknown_or_refused_is_understood() {
    for profile in MODELS {
        let lab = Lab::new(Spec::default().profile(profile).without_delays());
        let server = serve(&lab.host("bob"));
        let client = || lab.host("alice").flow("client");

        let lost = client().edit(|text| text.replace("\"bob\"", "\"nobody\""));
        fetch(&lost, &server)
            .failed()
            .says("KME does not know the peer");

        let stranger = client().kme("cert = \"own.pem\"").kme("key = \"own.key\"");
        openssl_at(
            &stranger,
            "req -x509 -newkey ed25519 -nodes -subj /CN=alice -keyout own.key -out own.pem",
        );
        fetch(&stranger, &server)
            .failed()
            .says("KME refused our credentials");

        let invented = [client_base(PAPER), vec![0x4b; 16]].concat();
        assert!(matches!(
            send_hello(server.port, PAPER, &invented),
            Reply::Alert(_)
        ));
        server.wait_for("KME does not have the key");

        lab.site("alice").inject(Fault::Empty);
        fetch(&client(), &server)
            .failed()
            .says("KME is out of keys");
        assert_eq!(lab.keys(), (0, 0));
    }
}
