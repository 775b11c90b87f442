#include "comm/transport/tls/session.hpp"

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>
#include <utility>

#include "comm/transport/tls/identity.hpp"

namespace shoal::comm {
namespace {

constexpr std::string_view kKeyIdentity = "shoal";

}  // namespace

struct TlsSession::Setup {
  Setup();
  static int pull(openssl::Bio* bio, char* data, int bytes);
  static int push(openssl::Bio* bio, const char* data, int bytes);
  static int note_certificate(openssl::Chain* chain, void* /*unused*/);

  openssl::Context* context;
  openssl::BioMethod* bio_method;
};

TlsSession::Setup::Setup() {
  using namespace openssl;
  const Api& ssl = api();
  context = ssl.new_context(ssl.tls_method());
  bio_method = ssl.new_bio_method(kBioSourceAndSink, "shoal");
  // No session is resumed, and a ticket would lie unread in a connection that only writes.
  if (!context || !bio_method || ssl.control(context, kSetMinimumVersion, kTls13, nullptr) != 1 ||
      ssl.set_ciphers(context, "TLS_AES_128_GCM_SHA256") != 1 || ssl.set_tickets(context, 0) != 1)
    throw Unusable("its policy (OPENSSL_CONF) does not allow TLS 1.3 with AES-128-GCM (" + take_reason() + ")");
  ssl.on_chain(context, note_certificate, nullptr);
  ssl.on_bio_read(bio_method, pull);
  ssl.on_bio_write(bio_method, push);
  ssl.on_bio_control(bio_method, [](Bio*, int command, long, void*) { return command == kBioFlush ? 1L : 0L; });
}

int TlsSession::Setup::pull(openssl::Bio* bio, char* data, int bytes) {
  TlsSession& self = *static_cast<TlsSession*>(openssl::api().bio_data(bio));
  const std::size_t taken = self.incoming_.view().copy(data, bytes);
  self.incoming_.drop(taken);
  self.starved_ = taken == 0;
  (self.starved_ ? self.ssl_.set_bio_flags : self.ssl_.clear_bio_flags)(bio, openssl::kBioRetryRead);
  return self.starved_ ? -1 : static_cast<int>(taken);
}

int TlsSession::Setup::push(openssl::Bio* bio, const char* data, int bytes) {
  RecordBatch& batch = static_cast<TlsSession*>(openssl::api().bio_data(bio))->outgoing_;
  if (std::cmp_greater(bytes, batch.room().size())) return -1;
  std::copy_n(data, bytes, batch.room().data());
  batch.grow(bytes);
  return bytes;
}

// This takes the place of checking a chain of authorities. OpenSSL still checks that the other side has the private
// key, and shake_hands() then asks whether the fingerprint is known.
int TlsSession::Setup::note_certificate(openssl::Chain* chain, void* /*unused*/) {
  const openssl::Api& ssl = openssl::api();
  TlsSession& self = behind(static_cast<openssl::Session*>(ssl.chain_data(chain, ssl.index_of_session())));
  try {
    self.their_fingerprint_ = fingerprint_of(ssl.first_of(chain));
  } catch (const std::bad_alloc&) {
    return 0;  // No exception may pass through OpenSSL.
  }
  return std::holds_alternative<Certified>(self.proof_) && !self.their_fingerprint_.empty() ? 1 : 0;
}

const TlsSession::Setup& TlsSession::setup() {
  static const Setup made;
  return made;
}

void prepare_tls() { TlsSession::setup(); }

TlsSession& TlsSession::behind(const openssl::Session* session) {
  return *static_cast<TlsSession*>(openssl::api().bio_data(openssl::api().bio_of(session)));
}

unsigned TlsSession::give_key(const openssl::Session* session, unsigned char* key, unsigned room) {
  const Key& own = std::get<Key>(behind(session).proof_);
  if (room < own.size()) return 0;
  std::ranges::copy(own, key);
  return static_cast<unsigned>(own.size());
}

TlsSession::TlsSession(Proof proof, Side side, RecordBatch& incoming, RecordBatch& outgoing)
    : proof_(std::move(proof)), incoming_(incoming), outgoing_(outgoing), session_(ssl_.new_session(setup().context)) {
  using openssl::Session;
  Session* session = session_.get();
  openssl::Bio* bio = session ? ssl_.new_bio(setup().bio_method) : nullptr;
  if (!bio) throw std::system_error(ENOMEM, std::generic_category(), "starting a TLS connection");
  ssl_.set_bio_data(bio, this);
  ssl_.set_bio_ready(bio, 1);
  ssl_.set_bio(session, bio, bio);
  (side == Side::Dialling ? ssl_.be_client : ssl_.be_server)(session);
  const auto* certified = std::get_if<Certified>(&proof_);
  if (certified || side == Side::Dialling) ssl_.set_verify(session, openssl::kDemandCertificate, nullptr);
  if (certified) {
    if (!certified->own->show_in(session))
      throw openssl::Unusable("its policy (OPENSSL_CONF) refuses a P-256 key (" + openssl::take_reason() + ")");
    return;
  }
  ssl_.on_client_key(session, [](Session* asking, const char* /*hint*/, char* identity, unsigned identity_room,
                                 unsigned char* key, unsigned key_room) {
    identity[kKeyIdentity.copy(identity, identity_room - 1)] = '\0';
    return give_key(asking, key, key_room);
  });
  ssl_.on_server_key(session, [](Session* asking, const char* identity, unsigned char* key, unsigned key_room) {
    return identity && identity == kKeyIdentity ? give_key(asking, key, key_room) : 0;
  });
}

bool TlsSession::has_seen_key() const { return ssl_.used_shared_key(session_.get()) == 1; }

TlsSession::State TlsSession::shake_hands() {
  starved_ = false;
  ssl_.clear_errors();
  if (ssl_.handshake(session_.get()) != 1) return starved_ ? State::UnderWay : judge_failure();
  const auto* certified = std::get_if<Certified>(&proof_);
  const bool known =
      certified ? !their_fingerprint_.empty() && certified->is_known(their_fingerprint_) : has_seen_key();
  return known ? State::Done : State::Unknown;
}

// A server answers a wrong key with one of these two alerts, depending on its version of OpenSSL.
TlsSession::State TlsSession::judge_failure() {
  reason_ = openssl::take_reason();
  const bool is_about_key = reason_.ends_with("alert illegal parameter") || reason_.ends_with("alert decrypt error");
  return is_about_key && std::holds_alternative<Key>(proof_) ? State::WrongKey : State::Refused;
}

bool TlsSession::encrypt(std::string_view content) {
  const int bytes = static_cast<int>(content.size());
  if (ssl_.write(session_.get(), content.data(), bytes) == bytes) return true;
  ssl_.clear_errors();
  return false;
}

bool TlsSession::change_key() { return ssl_.update_key(session_.get(), openssl::kOnlyOwnKey) == 1; }

std::optional<std::size_t> TlsSession::decrypt(std::span<char> out) {
  starved_ = false;
  const int bytes =
      ssl_.read(session_.get(), out.data(), static_cast<int>(std::min(out.size(), RecordBatch::kRecordContent)));
  if (bytes > 0 || starved_) return std::max(bytes, 0);
  ssl_.clear_errors();
  return std::nullopt;
}

bool TlsSession::has_input() const { return !incoming_.empty() || ssl_.unread_bytes(session_.get()) > 0; }

}  // namespace shoal::comm
